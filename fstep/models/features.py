"""From a microbatch to the head's input, on the packed path or on the plain one."""

import torch
from torch import Tensor

from fstep.data.batch import Forest, to_device
from fstep.data.example import Tokens
from fstep.models.capabilities import Capabilities
from fstep.models.forward_pass import ForwardPass


def node_features(can: Capabilities, call: ForwardPass, batch: Forest) -> list[Tensor]:
    """`Runner.run`'s outputs, with a row for each node that this rank runs."""
    packed = can.packed if can.packs(batch.examples) else None
    paths = () if packed else batch.paths.split([span.length for span in batch.spans])
    own = len(paths) or 1
    needed = own if can.always_packs else call.weights.placement.runs(own)
    # LayerDrop's draws decide nothing, and would set off a SplitWarning.
    with torch.random.fork_rng(devices=[], enabled=can.layerdrop):
        if packed:
            call = with_pictures(can, call, batch)
            runs = [packed.run(call, batch.tokens, batch.ids, batch, can.to_head)]
        else:
            sequences = (tokens for example in batch.examples for tokens in example.sequences)
            runs = [alone(can, call, t, batch.tokens[p], batch.ids[p]) for t, p in zip(sequences, paths, strict=True)]
        for _ in range(needed - own):  # their empty outputs keep them in the graph, so backward gathers too
            runs.append([x[:0] for x in can.plain.run(call, batch.tokens[:1], batch.ids[:1], None, can.to_head)])
    if call.offload:
        call.offload.finish()
    return runs[0] if len(runs) == 1 else [torch.cat(outputs) for outputs in zip(*runs, strict=True)]


def with_pictures(can: Capabilities, call: ForwardPass, batch: Forest) -> ForwardPass:
    """The call for the packed path."""
    shown = any(tokens.media for example in batch.examples for tokens in example.sequences)
    return can.seeing().in_forest(call, batch) if shown else call


def alone(can: Capabilities, call: ForwardPass, sequence: Tokens, tokens: Tensor, ids: Tensor) -> list[Tensor]:
    """The plain path's outputs for `tokens`, which are those of `sequence` on the device."""
    if sequence.media:
        call, tokens = can.seeing().alone(call, sequence, tokens)
    return can.plain.run(call, tokens, ids, None, can.to_head)


def scored_nodes(batch: Forest, pad_token: int | None) -> Tensor:
    """Each sequence's last node that is not the pad token, which is where transformers' classifiers score."""
    places, start = [], 0
    for sequence in (sequence for example in batch.examples for sequence in example.sequences):
        (real,) = (sequence.ids != pad_token).nonzero()
        places.append(start + int(real.max(initial=0)))
        start += len(sequence)
    return batch.paths[to_device(torch.tensor(places, dtype=torch.long), batch.paths.device)]
