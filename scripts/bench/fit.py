"""Check that the 8B QLoRA configs fit one 24 GB card, without the card.

fstep's own loading, automatic layout and gradient run in bf16 on tensors that have a shape and no data. Every example
is as long as the config allows, shares nothing, and is all targets. It fails if a peak leaves under 2 GB for CUDA.
"""

import gc
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from msgspec.structs import replace
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from tracing import Trace
from transformers import AutoConfig

import fstep
from fstep.data import Example, Tokens
from fstep.models.forward import prediction
from fstep.models.forward.capabilities import Capabilities, LogitTransform
from fstep.models.forward.forward_pass import ForwardPass
from fstep.models.forward.runner import Runner
from fstep.models.loading import loader, probe, weights
from fstep.models.loading.pretrained import Pretrained
from fstep.models.mixers import attention
from fstep.run import layout, recipe, setup
from fstep.run.config.parsing import read_config
from fstep.run.config.sections import RunConfig

CARD, RESERVE = 24e9, 2e9
_COMMON = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES = {
    "qwen3": {**_COMMON, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151936},
    "llama": {**_COMMON, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256},
}


def capabilities(model: Any, placed: Any, placement: Any, *_: Any) -> Capabilities:
    """The probe compares values, and there are none. This makes its largest pass: the whole model in fp32."""
    with _disable_current_modes():
        runner, plain = (Runner(model, kind, placement) for kind in (attention.IMPLEMENTATION, "eager"))
        _ = runner.modules, plain.modules
    with torch.no_grad():
        tokens = torch.zeros(10, dtype=torch.long)
        plain.run(ForwardPass(plain.supply(placed), dropout=False), tokens, tokens, None, to_head=False)
    return Capabilities(runner, runner, logit_transform=LogitTransform(), width=model.config.vocab_size, dropout=False)


def trace(config: RunConfig, family: str) -> tuple[Any, int, int]:
    """The layout, the peak while loading, and the peak in a step."""
    source = Pretrained("", None, AutoConfig.for_model(family, **SHAPES[family]), None, "")
    module, mesh = weights.hollow_model(source, reward=False), fstep.parallel.Mesh(device="cpu")
    length, sides = config.data.max_length or 0, 2 if config.objective.kind == "dpo" else 1
    with FakeTensorMode(allow_non_fake_inputs=True) as fake:
        mapped = {name: torch.empty(p.shape, dtype=torch.bfloat16) for name, p in module.named_parameters()}
        module.load_state_dict(mapped, assign=True)  # these stand for the file, which stays on the host
    with (
        mock.patch.object(weights, "read_model", return_value=module),
        mock.patch.object(probe, "find_capabilities", capabilities),
        mock.patch.object(loader, "_choose_kernels"),  # its short pass needs values
        mock.patch.object(layout, "device_memory", return_value=CARD),
        mock.patch.dict(layout.MOST_TOKENS, cpu=layout.MOST_TOKENS["cuda"]),
        mock.patch.dict(layout.BF16_BYTES, cpu=layout.BF16_BYTES["cuda"]),
        mock.patch.dict(prediction.CHUNK_LOGITS, cpu=prediction.CHUNK_LOGITS["cuda"]),
        mock.patch.object(torch.nn.Module, "to", lambda self, *_, **__: self),  # it cannot swap fake tensors
    ):
        with fake, Trace(mapped.values()) as seen:
            config, model, start = setup.make_model(config, source, mesh, sides * length)
            execution = config.execution
            state = setup.make_state(config, model, start, fstep.objectives.sft(model), mesh)
        loading, objective = seen.peak, fstep.objectives.dpo(model, start) if sides > 1 else fstep.objectives.sft(model)
        # The budget filled by two examples, and then the longest example.
        for count, tokens in ((2, min(length, (execution.microbatch_tokens or 0) // (2 * sides))), (1, length)):
            rows = [[Tokens([2 * n + side] * tokens, [1] * tokens) for side in range(sides)] for n in range(count)]
            batch = model.batch(Example(tuple(row)) for row in rows)
            with fake, seen:
                leaves = {name: param.detach().requires_grad_() for name, param in state.params.items()}
                loss: Any = objective(leaves, batch)
                torch.autograd.backward([term.total for term in loss.terms.values()])
    return execution, loading, seen.peak


def main() -> int:
    print("| config | shape | microbatch_tokens | recompute | loading, GB | a step, GB |\n" + "|---" * 6 + "|")
    worst = 0
    for path in sorted(Path("scripts/configs").glob("qlora_8b_*.toml")):
        config = recipe.with_length(recipe.with_defaults(read_config(str(path))), 100, None)
        for family in SHAPES:
            how, loading, step = trace(replace(config, execution=replace(config.execution, precision="bf16")), family)
            gc.freeze()  # collecting an earlier trace's fake tensors corrupts the heap
            cells = path.stem, family, how.microbatch_tokens, how.recompute, f"{loading / 1e9:.1f}", f"{step / 1e9:.1f}"
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)
            worst = max(worst, step)
    return int(worst > CARD - RESERVE)


if __name__ == "__main__":
    sys.exit(main())
