"""From a microbatch to the head's input, on the packed path or on the plain one."""

import torch
from torch import Tensor

from fstep.data.batch import Forest
from fstep.data.example import Tokens
from fstep.models.capabilities import Capabilities
from fstep.models.forward_pass import ForwardPass


def node_features(capabilities: Capabilities, call: ForwardPass, batch: Forest) -> list[Tensor]:
    """Run `batch` on the path that it can take. The outputs are `Runner.run`'s, with a row for each local node."""
    packed = capabilities.packed if capabilities.packs(batch.examples) else None
    paths = () if packed else batch.paths.split([span.length for span in batch.spans])
    passes = len(paths) or 1
    fillers = 0 if capabilities.always_packs else call.weights.placement.runs(passes) - passes
    # LayerDrop's draws decide nothing, and would set off a SplitWarning.
    with torch.random.fork_rng(devices=[], enabled=capabilities.layerdrop):
        if packed:
            call = with_pictures(capabilities, call, batch)
            runs = [packed.run(call, batch.tokens, batch.ids, batch, capabilities.to_head)]
        else:
            pairs = zip((tokens for example in batch.examples for tokens in example.sequences), paths, strict=True)
            runs = [alone(capabilities, call, tokens, batch.tokens[path], batch.ids[path]) for tokens, path in pairs]
        for _ in range(fillers):  # their empty outputs keep them in the graph, so backward gathers too
            outputs = capabilities.plain.run(call, batch.tokens[:1], batch.ids[:1], None, capabilities.to_head)
            runs.append([x[:0] for x in outputs])
    if call.offload:
        call.offload.finish()
    return runs[0] if len(runs) == 1 else [torch.cat(outputs) for outputs in zip(*runs, strict=True)]


def with_pictures(capabilities: Capabilities, call: ForwardPass, batch: Forest) -> ForwardPass:
    """`call` for the packed path, with the pictures of `batch` if it has any."""
    shown = any(tokens.media for example in batch.examples for tokens in example.sequences)
    return capabilities.seeing().in_forest(call, batch) if shown else call


def alone(capabilities: Capabilities, call: ForwardPass, sequence: Tokens, tokens: Tensor, ids: Tensor) -> list[Tensor]:
    """The plain path's outputs for `tokens`, which are those of `sequence` on the device."""
    if sequence.media:
        call, tokens = capabilities.seeing().alone(call, sequence, tokens)
    return capabilities.plain.run(call, tokens, ids, None, capabilities.to_head)
