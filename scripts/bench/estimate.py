"""Estimate a rank's memory and collectives for 8B and 70B Llama shapes, without the hardware.

It runs fstep's own forward and backward, in bf16 with recomputation, on tensors that have a shape and no data, in a
fake process group. Each data-parallel group takes one sequence, and every token is a target.
"""

import argparse
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from tracing import KINDS, Trace
from transformers import LlamaConfig

import fstep
from fstep.data import Example, Tokens
from fstep.models import meta_model
from fstep.models.execution import Execution
from fstep.models.forward import prediction
from fstep.models.forward.capabilities import Capabilities, LogitTransform
from fstep.models.forward.runner import Runner
from fstep.models.info import ModelInfo
from fstep.models.loading import weights
from fstep.models.loading.pretrained import Pretrained
from fstep.models.mixers import attention
from fstep.models.model import Model

SHAPES = {
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}
LAYOUTS = ((8, 1), (64, 1), (64, 8))
LENGTHS = (4096, 32768)
SCALARS = 6  # a step's all-reduces of its turns, counts, sums and computed tokens, whether to stop and whether to save


def trace(shape: dict[str, int], mesh: fstep.parallel.Mesh, length: int) -> tuple[int, int, Counter[str]]:
    """A rank's bytes of weights, gradients and moments; its peak beyond those; and a step's collectives."""
    config = LlamaConfig(**shape, num_key_value_heads=8, vocab_size=128256, max_position_embeddings=length)
    source = Pretrained("", None, config, None, "")
    module = weights.hollow_model(source, reward=False)
    placement, (meta, hollow) = mesh.placement(module), meta_model.strip(module)
    runner = Runner(module, attention.IMPLEMENTATION, placement)
    capabilities = Capabilities(
        runner, runner, logit_transform=LogitTransform(), width=config.vocab_size, dropout=False
    )
    info = ModelInfo("", "lm", length, 0.0, config.vocab_size, None, None)
    model = Model(info, mesh.device, source, meta, {}, capabilities, placement, Execution("bf16", recompute=True))
    batch = model.batch([Example((Tokens([1] * length, [1] * length),))])
    with FakeTensorMode(allow_non_fake_inputs=True):
        pieces = {
            n: mesh.split(placement.piece(n, torch.empty(p.shape), mesh.device, p.dtype)) for n, p in hollow.items()
        }
        grads = {name: torch.zeros_like(piece) for name, (piece, _) in pieces.items()}
        for name, (piece, _) in pieces.items():
            piece.requires_grad_().grad = grads[name]
        with Trace([*grads.values(), *(piece for piece, _ in pieces.values())]) as seen:
            loss: Any = fstep.objectives.sft(model)({name: mesh.join(*piece) for name, piece in pieces.items()}, batch)
            loss.terms["loss"].total.backward()
            mesh.all_reduce_gradients(grads, {name: sharding for name, (_, sharding) in pieces.items()})
    return 4 * sum(grad.nbytes for grad in grads.values()), seen.peak, seen.collectives + Counter(allreduce=SCALARS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    prediction.CHUNK_LOGITS["cpu"] = prediction.CHUNK_LOGITS["cuda"]
    shapes = parser.parse_args().shapes
    print(
        "| shape | ranks | layout | state, GB | at 4k, GB | at 32k, GB | all-gathers | reduce-scatters | all-reduces |"
    )
    print("|---" * 9 + "|")
    for name in shapes:
        for ranks, across in LAYOUTS:
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
            mesh = fstep.parallel.Mesh(shard=True, tensor_parallel=across, device="cpu")
            (state, short, collectives), (_, long, _) = (trace(SHAPES[name], mesh, length) for length in LENGTHS)
            layout = "sharded" if across == 1 else f"{ranks // across} sharded x {across} tensor parallel"
            sizes = [f"{size / 1e9:.1f}" for size in (state, state + short, state + long)]
            cells = [name, ranks, layout, *sizes, *(collectives[kind] for kind in KINDS)]
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
