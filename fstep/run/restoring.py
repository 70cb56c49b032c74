"""Using what a run has saved without its data or code: its model and params, and how they were prompted."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
import msgspec
import torch
from msgspec.structs import replace

from fstep.core.state import Params
from fstep.data.dataset import Dataset
from fstep.data.encode.encoder import Encoder
from fstep.data.encode.template import FIRST_PREAMBLE, PARTS_PREAMBLE, template_variables
from fstep.data.encode.tokenizer import Tokenizer, shared_length
from fstep.errors import InputError
from fstep.hf import export, vision, weights
from fstep.hf.config import HeadKind, LoraConfig, ModelConfig
from fstep.hf.hub import UNPINNED, Pins
from fstep.hf.pretrained import Pretrained, customize, open_pretrained
from fstep.models import loading
from fstep.models.execution import Execution
from fstep.models.model import Model
from fstep.parallel import Mesh
from fstep.run import migrate
from fstep.run.config.sections import RunConfig
from fstep.run.console import note
from fstep.run.folder import RunFolder, SavedRun, formatted
from fstep.run.recipe import changed_inputs
from fstep.run.record import Record
from fstep.storage import checkpoint, owned

FORMAT = 1
_FILE = "prompting.json"


class Prompting(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`prompting.json`: how a run's rows were put to its model."""

    format: int = FORMAT
    chat: bool | None = None
    """Whether the rows went through the chat template, where that is known."""
    chat_template: str | dict[str, str] | None = None
    stop_tokens: list[int] = []
    """The terminators that were trained."""


def restore(
    result: SavedRun,
    device: torch.device,
    mesh: Mesh | None = None,
    *,
    quantized: bool = True,
    execution: Execution | None = None,
    pictures: bool | None = None,
) -> tuple[Model, Params, Params | None]:
    """Load a run. Returns the model, its params, and those that it began with, unless only its export is left.

    Without `quantized`, an adapter that trained on a 4-bit base is put on that base's original weights.
    """
    config = result.config
    settings = config.model if quantized else replace(config.model, quantize=None)
    settings = settings if pictures is None else replace(settings, pictures=pictures)
    if result.is_export:
        name = str(result.folder.export)
        pins = result.record.plan.pins
        model, params = published(name, device, settings.quantize, result.trust, execution, pins, settings.pictures)
        return model, params, None
    # On one rank the checkpoint is read as the base loads, since a run that is going on may soon prune it.
    alone = not mesh or mesh.size == 1
    with ThreadPoolExecutor(1, "fstep-read") as thread:
        read = thread.submit(checkpoint.load_params, result.checkpoint, "cpu") if alone and result.checkpoint else None
        base = base_of(result)
        check_base(result, base)
        head = config.objective.head
        model, like = loading.build(
            base, settings, config.lora, head=head, seed=config.seed, device=device, execution=execution, mesh=mesh
        )
    params = read.result() if read else {}
    if result.checkpoint is None:
        return model, like, like
    say_corrections(result.record, model)
    if params.keys() != like.keys() and (not alone or result.checkpoint.is_dir()):
        params = read_params(result.checkpoint, model, like)  # by the names that this model has
    of_objective = model.own_params(params)
    stored = {(name, param.shape) for name, param in params.items() if name not in of_objective}
    if differing := stored ^ {(name, param.shape) for name, param in like.items()}:
        raise InputError(
            f"{result.checkpoint} and the model disagree on the weight {min(differing)[0]}. Use the versions of "
            "transformers and peft that wrote it."
        )
    return model, {name: param.to(device) for name, param in params.items()}, like


def published(
    name: str,
    device: torch.device,
    quantize: str | None = None,
    trust: bool = False,
    execution: Execution | None = None,
    pins: Pins = UNPINNED,
    pictures: bool | None = None,
) -> tuple[Model, Params]:
    """Load a model or an adapter as transformers or peft has it."""
    source = open_pretrained(name, "the model", trust=trust, pins=pins)
    head: HeadKind = "reward" if source.scores else "lm"
    settings = ModelConfig(
        name=name,
        quantize="nf4" if quantize and source.adapter else None,
        router_balance=0.0,
        dropout=False,
        pictures=pictures,
    )
    model, params = loading.build(
        source, settings, LoraConfig() if source.adapter else None, head=head, device=device, execution=execution
    )
    return model, {**params, **model.own_params(export.read(source))}


def base_of(result: SavedRun) -> Pretrained:
    """Open the model that the run started from, with the tokens and the template that it trained with."""
    settings = result.config.model
    template = read_prompting(result.folder).chat_template
    if Path(result.base).is_absolute() and not Path(result.base).exists():
        raise InputError(
            f"{result.folder.shown()} started from {result.base}, which is not there. Put it back; or for export and "
            "generate, give its new place as --base."
        )
    revision = settings.revision if result.base == settings.name else None
    base = open_pretrained(result.base, trust=result.trust, revision=revision, pins=result.record.plan.pins)
    given = template if settings.chat_template and isinstance(template, str) else None  # the processor gets it too
    source = customize(base, replace(settings, chat_template=given) if template else settings)
    if template:
        source.tokenizer.chat_template = template
    return attrs.evolve(source, dtype=getattr(torch, result.record.plan.dtype))


def say_corrections(record: Record, model: Model) -> None:
    """Warn of the rules that have been corrected since this run last trained."""
    if corrections := record.corrections(model):
        note("warning", corrections)


def check_base(result: SavedRun, base: Pretrained) -> None:
    if changes := changed_inputs(result.config, result.record.fingerprints, {"model": base.fingerprint()}):
        raise InputError(
            f"{result.folder.shown()} cannot be used, because of {changes[0]}. Leave out any override of "
            f"model.config. Restore {result.base}, or give a copy of it as --base (for eval, as model.name). If that "
            "is the export of a run which has trained on, fstep export --step N makes the copy."
        )


def upgrade(path: Path, model: Model, like: Params) -> checkpoint.Upgrade:
    """Return the function that fits a run's checkpoint to this model and its params, `like`."""
    is_reward = model.info.head == "reward"
    # The model's own towers are empty, so their names come from a new one.
    return migrate.checkpoint(
        path, like.keys(), lambda: vision.towers(weights.build_on_meta(model.pretrained, is_reward))
    )


def read_params(path: Path, model: Model, like: Params) -> Params:
    """Read a checkpoint's params onto the model's device, split as those in `like` are."""
    return checkpoint.load_params(path, model.device, model.ranks, like, upgrade(path, model, like))


def stop_tokens(folder: RunFolder, tokenizer: Any) -> list[int]:
    """The tokens at which a run's model stops, beside those of its base."""
    stored = read_prompting(folder).stop_tokens
    if folder.record is None:
        return stored
    config = folder.record.plan.config

    def plausible() -> set[int]:
        ends = Encoder(Tokenizer(tokenizer), config.data, "sequence").turn_ends
        return {*ends, *tokenizer.convert_tokens_to_ids(list(config.objective.stop_tokens))}

    return folder.record.stop_tokens(stored, plausible)


def describe_prompting(export: Path, folder: RunFolder) -> None:
    """Note in an export how its run was prompted. The user's own text stays out, since an export may be shared."""
    assert folder.record is not None
    given = folder.record.plan.config.data.template_options
    options = {name: value for name, value in given.items() if isinstance(value, int | float)}
    owned.describe(export, chat=read_prompting(folder).chat, template_options=options)


def prompting_of(config: RunConfig, train: Dataset, tokenizer: Any) -> Prompting:
    """Find how a run prompts its model. It uses the chat template if any corpus's first example shows that."""
    starts = list(itertools.accumulate(train.sizes, initial=0))
    firsts = [train[start].sequences[0].ids.tolist() for start, end in itertools.pairwise(starts) if end > start]
    header = _header(tokenizer, template_variables(config.data.template_options))
    chat = bool(header) and any(header in "".join(tokenizer.decode(ids).split()) for ids in firsts)
    chat = chat or config.objective.has_agent
    stops = {*train.terminators, *tokenizer.convert_tokens_to_ids(list(config.objective.stop_tokens))}
    return Prompting(chat=chat, chat_template=tokenizer.chat_template, stop_tokens=sorted(stops))


def write_prompting(prompting: Prompting, folder: RunFolder, by_another_reader: bool) -> None:
    """Write `prompting.json`. It follows from the recipe, so one that differs in a begun run was edited by hand.

    Its stop tokens may also differ if it was written `by_another_reader` of the rows.
    """
    past = folder.past()
    if past and past.plan.config.data.stream and (folder.path / _FILE).is_file():
        return  # it may have been extended

    def is_ours(_: bytes) -> bool:
        with suppress(InputError):
            stored = read_prompting(folder)
            stops = prompting.stop_tokens if by_another_reader else stored.stop_tokens
            return not past or replace(stored, stop_tokens=stops) == prompting
        return not past

    owned.replace_file(folder.path / _FILE, formatted(prompting), is_ours)


def extend_prompting(folder: RunFolder, stop_tokens: Sequence[int], chat_template: str | None) -> None:
    """Add what a stream's later rows have trained."""
    stored = read_prompting(folder)
    stops = sorted({*stored.stop_tokens, *stop_tokens})
    extended = replace(stored, stop_tokens=stops, chat_template=chat_template or stored.chat_template)
    if extended != stored:
        owned.replace_file(folder.path / _FILE, formatted(extended), lambda _: True)


def read_prompting(folder: RunFolder) -> Prompting:
    advice = "Restore it, or remove it to use the model's own."
    stored = folder.read_json(_FILE, Prompting, FORMAT, advice) or Prompting()
    if isinstance(stored.chat_template, str):
        template = migrate.chat_template(stored.chat_template, FIRST_PREAMBLE, PARTS_PREAMBLE)
        return replace(stored, chat_template=template)
    return stored


def _header(tokenizer: Any, options: dict[str, Any]) -> str:
    """What the template writes between a question and its answer, without white space."""
    turns = [{"role": "user", "content": "Zq7Ask"}, {"role": "assistant", "content": "Zq7Reply"}]
    try:
        texts = [
            tokenizer.apply_chat_template(turns[:n], tokenize=False, add_generation_prompt=n == 1, **options)
            for n in (1, 2)
        ]
    except Exception:  # there is no template, or one that these rows did not use: a template can fail in any way
        return ""
    prompt, whole = (text.rpartition("Zq7Ask")[2] for text in texts)
    return "".join(prompt[: shared_length(prompt, whole)].split())
