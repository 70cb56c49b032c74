"""Pictures in a forest prove themselves: on loading, they are compared with the model's own forward."""

from contextlib import ExitStack
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from fstep.data.batch.forest import forest
from fstep.data.example import Example, Tokens
from fstep.kernels.backends import true_fp32
from fstep.models.forward.capabilities import Capabilities
from fstep.models.forward.forward_pass import ForwardPass
from fstep.models.loading.probing.probe_batch import close
from fstep.models.vision.vision import Vision
from fstep.validation.errors import InputError


@torch.no_grad()
@true_fp32()
def probed(vision: Vision, can: Capabilities, call: ForwardPass, device: torch.device) -> Vision:
    """`vision`, with the path that its pictures take and what they cost."""
    tokens = vision.processor.sample
    stranger = Tokens([tokens.ids[0], vision.text, vision.text], [0] * 3)
    batch = forest([Example((stranger, tokens))]).to(device)
    path, work = batch.paths[len(stranger) :], list[int]()

    def count(module: Any, _: Any, output: Tensor) -> None:
        work.append(output.numel() * module.in_features)

    try:
        with ExitStack() as stack:
            for name, module in can.plain.modules.model.named_modules():
                if isinstance(module, nn.Linear) and f"{name}.weight" in (*vision.frozen, *vision.trained):
                    stack.enter_context(module.register_forward_hook(count))
            own, ids = vision.alone(call, tokens, batch.tokens[path])
            expected = can.plain.run(own, ids, batch.ids[path], None, can.to_head)[0]
            del own  # it holds the towers in fp32
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"model.name: this model's own forward fails on a picture: {error!r:.300}") from error
    # Frozen towers have no backward, which is two thirds of a token's work.
    each = sum(work) / sum(end - start for start, end, _ in tokens.media) / (1 if vision.trained else 3)
    layers = sum(call.weights.weights[p].shape.numel() for places in can.plain.layer_places.values() for p in places)
    vision = attrs.evolve(vision, cost=each / max(layers, 1))
    if not can.packed or can.pads:
        return attrs.evolve(vision, why_plain="only the packed path takes them")
    try:
        if not vision.trained and _uses_model(vision, call):
            vision = attrs.evolve(vision, uses_model=True)
        shown = vision.in_forest(call, batch)
        found = can.packed.run(shown, batch.tokens, batch.ids, batch, can.to_head)[0][path]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return attrs.evolve(vision, why_plain=f"it raised {error!r:.100}")
    why = "" if close(found, expected) else "their packed output differs from its own"
    return attrs.evolve(vision, why_plain=why, looks_ahead=bool(shown.media and shown.media.blocks))


def _uses_model(vision: Vision, call: ForwardPass) -> bool:
    """Every module outside the towers is made to give NaN, to see whether any of it reaches a picture's embeddings.

    It does where a picture becomes rows of the embedding table, and in Gemma 3n, whose projector also serves text.
    """

    def spoil(_: Any, __: Any, output: Any) -> Any:
        return output * torch.nan if isinstance(output, Tensor) and output.is_floating_point() else output

    with ExitStack() as stack:
        for name, module in vision.runner.modules.model.named_modules():
            if any(place not in vision.frozen for place, _ in module.named_parameters(name, recurse=False)):
                stack.enter_context(module.register_forward_hook(spoil))
        seen = vision.see(call, vision.processor.sample.media[0].picture)
    return any(x.isnan().any() for x in (seen.features, *seen.deeper))
