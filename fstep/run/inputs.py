"""All that a run can read and check before any weights load."""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import attrs
from msgspec.structs import asdict

from fstep import user_code
from fstep.data.config import DataConfig, Kind, stored
from fstep.data.dataset import Dataset, first_beyond, has_pictures
from fstep.data.loader import dataset_of, resolve
from fstep.data.processor import Processor
from fstep.data.read.shards import RawCorpus
from fstep.data.stream import Stream
from fstep.data.windows import Order, StoredWindows, Windows
from fstep.errors import InputError
from fstep.hf import vision
from fstep.hf.config import ModelConfig
from fstep.hf.pretrained import Pretrained, customize, open_pretrained
from fstep.models.model import check_ids
from fstep.objectives.config import OtherModel
from fstep.objectives.interface import Preview
from fstep.run import origin, scores
from fstep.run.config.parsing import eval_data
from fstep.run.config.sections import RunConfig
from fstep.run.console import note
from fstep.run.places import Places
from fstep.run.record import RUN, HeldOut, Record
from fstep.run.request import Request


@attrs.frozen(eq=False)
class Inputs:
    """A run's data, and what its objective names."""

    others: dict[str, Pretrained]
    """The objective's other models, by label."""
    functions: dict[str, Callable[..., Any]]
    """The objective's functions."""
    train: Dataset
    """Of a stream, only its first rows."""
    held_out: Dataset | None
    windows: Windows
    longest: int
    """The most tokens to expect in an example."""
    steps: int
    batch_size: int
    pictures: bool = False
    """Whether its models need their towers."""
    held_out_members: HeldOut | None = None
    """What `eval.fraction` held out."""
    run_id: str | None = None
    """As in `Record.origins`."""
    exam: scores.Exam | None = None

    def interval(self, every: int | Literal["epoch"]) -> int:
        """The steps that `eval.every` or `checkpoint.every` stands for."""
        return _steps_of_epochs(1, self.windows) if every == "epoch" else every


def read_inputs(
    config: RunConfig,
    source: Pretrained,
    request: Request,
    past: Record | None = None,
    key: str = "data.path",
    run_id: str | None = None,
) -> Inputs:
    """Read the data, and open the objective's functions and other models.

    `source` is the model that trains, `past` is the run that goes on, and `key` is what messages call `data.path`.
    `run_id` is that of a run that may have no record yet.
    """
    run_id = run_id or (past.origins.get(RUN) if past else None)
    objective = config.objective
    functions = _load_functions(objective.functions(), request)
    others = open_others(config, source, request.places)
    preview = Preview(source.tokenizer, {label: other.tokenizer for label, other in others.items()}, functions)
    objective.check(preview)
    context = row_context(config, source, others)

    files: dict[str, set[Path]] = {}

    def load(settings: DataConfig, kinds: tuple[Kind, ...], key: str) -> tuple[Dataset, Stream | None]:
        settings, corpora = _open_rows(settings, context, key, request)
        dataset = dataset_of(settings, corpora, source.tokenizer, kinds, key, run_id)
        files[key] = {file.resolve() for corpus in corpora for shard in corpus.shards for file in shard.files}
        if not settings.stream:
            return dataset, None
        return dataset, Stream(settings, corpora, dataset, source.tokenizer, config.train.batch_size, config.seed)

    train, stream = load(config.data, objective.kinds, key)
    held_out = members = None
    if settings := eval_data(config):
        held_out, _ = load(settings, (train.kind,), "eval.path")
    elif config.eval and config.eval.fraction:
        train, held_out, members = _hold_out(train, config, past)
    for dataset in filter(None, (train, held_out)):
        for reader in (source, *_readers(config, others)):
            _check_vocabulary(dataset, reader, source.tokenizer)
    _check_rows(config, attrs.evolve(preview, examples=train), key)
    if held_out and eval_data(config):
        _check_rows(config, attrs.evolve(preview, examples=held_out), "eval.path")
    if pictures := takes_pictures(config, filter(None, (train, held_out)), trains=key == "data.path"):
        others = _for_pictures(config, source, others)
    exam = read_exam(config, source, request, held_out, run_id) if held_out else None
    if stream and (both := files[key] & files.get("eval.path", set())):  # only the first rows can be compared
        note("warning", f"{min(both)} is in data.path too, so the rows of eval.path are not held out.")
    windows = stream or _stored_windows(config, train)
    return Inputs(
        others=others,
        functions=functions,
        train=train,
        held_out=held_out,
        windows=windows,
        longest=longest_example(config.data, train),
        steps=config.train.steps or _steps_of_epochs(config.train.epochs or 1, windows),
        batch_size=config.train.batch_size,
        pictures=pictures,
        held_out_members=members,
        run_id=None if stream else run_id,
        exam=exam,
    )


def _stored_windows(config: RunConfig, train: Dataset) -> StoredWindows:
    order = Order(
        train,
        config.train.batch_size,
        seed=config.seed,
        shuffle=config.data.shuffle,
        max_steps_per_epoch=config.train.max_steps_per_epoch,
    )
    return StoredWindows(train, order)


def _steps_of_epochs(epochs: float, windows: Windows) -> int:
    assert isinstance(windows, StoredWindows)  # a stream has no epochs
    return math.ceil(round(epochs * windows.order.steps_per_epoch, 6))


def read_exam(
    config: RunConfig, source: Pretrained, request: Request, held_out: Dataset, run_id: str | None = None
) -> scores.Exam | None:
    """Read the held-out rows again as prompts, if there are `eval.scores`."""
    if not (config.eval and config.eval.scores):
        return None
    functions = _load_functions(config.eval.functions(), request)
    key = "eval.path" if eval_data(config) else "data.path"

    def as_prompts(settings: DataConfig, context: int | None) -> Dataset:
        return dataset_of(*_open_rows(settings, context, key, request), source.tokenizer, ("prompt",), key, run_id)

    data = eval_data(config) or config.data
    return scores.exam(config, functions, source.tokenizer, source.context_length, held_out, as_prompts, data)


def _load_functions(named: Mapping[str, str], request: Request) -> dict[str, Callable[..., Any]]:
    """Load the functions in files, and add those that were passed from Python. `named` has the key of each."""
    in_files = {name: key for name, key in named.items() if name not in request.functions}
    return {**request.functions, **user_code.load_functions(in_files)}


def _open_rows(
    settings: DataConfig, context: int | None, key: str, request: Request
) -> tuple[DataConfig, list[RawCorpus]]:
    settings = settings if key == "data.path" else stored(settings)  # held-out rows are read again and again
    rows = request.rows.get(key, settings)
    options = {} if isinstance(rows, DataConfig) else {k: v for k, v in asdict(settings).items() if k != "path"}
    return resolve(rows, context, key, options, request.folder.path)


def _hold_out(dataset: Dataset, config: RunConfig, past: Record | None) -> tuple[Dataset, Dataset, HeldOut]:
    """Split off the examples that the run has held out so far, or else draw them."""
    assert config.eval and config.eval.fraction
    members = past.held_out_members(dataset) if past and past.plan.splits_as(config) else None
    members = members or dataset.draw(config.eval.fraction, config.seed, "prompt", _held_out_by_parent(config))
    return *dataset.split_at(members, config.seed), HeldOut.store(dataset, members)


def _held_out_by_parent(config: RunConfig) -> list[int]:
    """The prompts that were held out by the run that this one branches from. It has trained on the others."""
    parent = origin.parent_record(config)
    held_out = parent and parent.plan.held_out
    return [int(prompt, 16) for prompt in held_out.prompts.split()] if held_out else []


def longest_example(config: DataConfig, examples: Dataset) -> int:
    """The most tokens to expect. A stream's later rows may fill `max_length`."""
    limit = (config.max_length or 0) * (2 if examples.kind == "pair" else 1)
    return max(examples.longest, limit if config.stream else 0)


def _check_rows(config: RunConfig, preview: Preview, key: str) -> None:
    """Refuse rows that lack what the objective needs, and say which rows they are."""
    try:
        config.objective.check(preview)
    except InputError as error:
        if key == "data.path":
            raise
        raise InputError(f"{key}: its rows do not suit the objective. {error}") from None


def _readers(config: RunConfig, others: Mapping[str, Pretrained]) -> list[Pretrained]:
    """The other models that read the run's own tokens, as a teacher does. A reward model encodes the text itself."""
    needed = config.objective.models()
    return [other for label, other in others.items() if needed[label].head == "lm"]


def _check_vocabulary(dataset: Dataset, source: Pretrained, tokenizer: Any) -> None:
    """Refuse a token that the model has no row for. A model grows to its tokenizer's size only for new tokens."""
    rows = getattr(source.config.get_text_config(), "vocab_size", None)
    if rows and max(source.new_tokens, default=0) < rows and (example := first_beyond(dataset, rows)):
        try:
            check_ids(example, rows, tokenizer)
        except InputError as error:
            raise InputError(f"{source.key}: {error}") from None


def row_context(config: RunConfig, source: Pretrained, others: Mapping[str, Pretrained]) -> int | None:
    """The most tokens that a row may have. A teacher reads the rows too."""
    room = config.objective.room
    max_length = config.data.max_length
    shortest = min([source, *_readers(config, others)], key=lambda model: model.context_length or math.inf)
    context = shortest.context_length
    whose = "" if shortest is source else f", that of {shortest.key}"
    if context and whose and max_length and max_length > context:
        raise InputError(f"data.max_length is {max_length:,}, beyond a context of {context:,}{whose}. Lower it.")
    if context and room and room + (max_length or 2) > context:
        raise InputError(
            f"objective.max_new_tokens is {room:,}, which leaves no room for prompts of {max_length or 2:,} tokens "
            f"in a context of {context:,}{whose}. Lower it{', or data.max_length' if max_length else ''}."
        )
    return context and context - room


def open_others(config: RunConfig, source: Pretrained, places: Places) -> dict[str, Pretrained]:
    """Open the objective's other models, by label."""
    return {label: _open(other, source, places) for label, other in config.objective.models().items()}


def _open(other: OtherModel, trained: Pretrained, places: Places) -> Pretrained:
    source = open_pretrained(places.get(other.name, other.name), other.key, trust=trained.trust, pins=trained.pins)
    if other.head == "reward" and not source.scores:
        raise InputError(f'{other.key}: {other.name} is not a reward model. Train one with objective.kind = "reward".')
    if other.head == "lm" and source.scores:
        raise InputError(
            f"{other.key}: {other.name} is a reward model, which predicts no tokens. Give a language model."
        )
    return source


def takes_pictures(config: RunConfig, datasets: Iterable[Dataset], trains: bool = True) -> bool:
    """Whether the run takes pictures. It refuses the keys that do not fit the answer.

    Rows that are only evaluated need have none, whatever the run was set to do with them.
    """
    in_rows = any(map(has_pictures, datasets))
    if in_rows and config.model.pictures is False:
        raise InputError("The rows have pictures, and model.pictures is false. Remove that key.")
    if not (in_rows or config.model.pictures or config.model.train_vision):
        if config.model.processor and trains:
            raise InputError("model.processor is for pictures, and the rows have none. Remove it.")
        if config.data.picture_root:
            raise InputError("data.picture_root is for pictures, and the rows have none. Remove it.")
        return False
    if config.model.train_vision and trains and not (in_rows or config.data.stream):
        raise InputError("model.train_vision needs pictures to train on, and the rows have none. Remove it.")
    config.objective.check_pictures()
    return True


def _for_pictures(config: RunConfig, source: Pretrained, others: Mapping[str, Pretrained]) -> dict[str, Pretrained]:
    """Check that the other models take pictures. A teacher reads the run's tokens, so it gets the same processor."""
    opened = dict(others)
    for label, other in config.objective.models().items():
        if Processor.of(others[label].tokenizer) is None:
            raise InputError(
                f"{other.key}: {other.name} takes no pictures, and the rows have them. Give one that does."
            )
        if other.head == "lm":
            opened[label] = customize(others[label], ModelConfig(name=other.name, processor=config.model.processor))
        theirs = _picture_tokens(opened[label])  # it refuses a processor that fstep cannot follow
        if other.head == "lm" and theirs != _picture_tokens(source):
            raise InputError(
                f"{other.key}: {other.name} makes other tokens of a picture than {source.base} does, so it cannot "
                "read the same rows. Give one with the same processor."
            )
    return opened


def _picture_tokens(source: Pretrained) -> list[int]:
    """The ids that stand for a drawn picture."""
    vision.check_config(source)
    processor = Processor.of(source.tokenizer)
    assert processor is not None
    start, end, _ = processor.sample.media[0]
    return list(processor.sample.ids[start:end])
