"""What a config would train on, as text: a few examples, their lengths, and what each truncation would keep."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
from attrs import define, field
from msgspec.structs import replace

from fstep.data.config import DataConfig, Kind, Truncation
from fstep.data.dataset import Dataset
from fstep.data.encode.encoder import Encoder, count_targets
from fstep.data.encode.tokenizer import Tokenizer
from fstep.data.example import Example, Tokens
from fstep.data.loader import dataset_of, resolve
from fstep.data.prepare import Prepared, Preparer, batches, rows_of
from fstep.data.read.columns import KINDS
from fstep.data.read.shards import Input
from fstep.data.report import counted
from fstep.errors import printable

SAMPLE_EXAMPLES = 20_000
OPEN, CLOSE = "⟦", "⟧"
_GREEN, _RESET = "\x1b[32m", "\x1b[0m"
_RUN_CHARACTERS = 600
_BAR = 40


def preview(
    config: DataConfig,
    tokenizer: Any,
    *,
    kinds: Sequence[Kind] = KINDS,
    context_length: int | None = None,
    examples: int = 3,
    colour: bool = False,
    output: Path | None = None,
) -> str:
    """It fills the cache too, so the run that follows starts at once. `output` is that run's folder."""
    config, corpora = resolve(config, context_length, "data.path", {}, output)
    dataset = dataset_of(config, corpora, tokenizer, kinds, "data.path")
    stride = -(-len(dataset) // SAMPLE_EXAMPLES)
    survey = _survey(corpora, Tokenizer(tokenizer), config, dataset.kind, stride)
    sample = f", from one row in {stride}" if stride > 1 else ""
    sections = [dataset.summary()]
    if shown := [_show(example, dataset.kind, tokenizer, colour) for example in _chosen(dataset, examples)]:
        sections += [f"Targets are between {OPEN} and {CLOSE}.", *shown]
    sections.append("\n".join([f"Tokens a row, before truncation{sample}:", *_histogram(survey.lengths)]))
    if config.max_length:
        over = sum(length > config.max_length for length in survey.lengths)
        title = f"{counted(over, 'row')} over max_length = {config.max_length:,}{sample}. Each truncation would keep:"
        table = [
            f"  {method:<6}{survey.examples[method]:>12,} examples{survey.targets[method]:>16,} targets"
            + "  (chosen)" * (method == config.truncation)
            for method in survey.examples
        ]
        sections.append("\n".join([title, *table]))
    return "\n\n".join(sections)


def _chosen(dataset: Dataset, count: int) -> Iterator[Example]:
    """The first examples of each corpus, in turn."""
    starts = list(itertools.accumulate(dataset.sizes, initial=0))
    heads = [range(start, end)[:count] for start, end in itertools.pairwise(starts)]
    indices = [index for turn in itertools.zip_longest(*heads) for index in turn if index is not None]
    return (dataset[index] for index in indices[: max(count, 0)])


def _show(example: Example, kind: Kind, tokenizer: Any, colour: bool) -> str:
    titles = [f", sequence {n}" if len(example.sequences) > 1 else "" for n in range(1, len(example.sequences) + 1)]
    if kind == "pair":
        titles = [", chosen", ", rejected"]
    elif kind == "labelled":
        titles = [f", label {str(example.fields['label']).lower()}"]
    return "\n".join(
        f"--- {printable(example.origin)}{title}: "
        f"{counted(len(tokens), 'token')}, {counted(len(tokens.targets), 'target')}\n"
        + _marked(tokens, tokenizer, colour)
        for title, tokens in zip(titles, example.sequences, strict=True)
    )


def _marked(tokens: Tokens, tokenizer: Any, colour: bool) -> str:
    def decode(start: int, end: int) -> str:
        return str(tokenizer.decode(tokens.ids[start:end].tolist(), clean_up_tokenization_spaces=False))

    pictures = {start: picture for start, _, picture in tokens.media}
    edges = {0, *(np.flatnonzero(np.diff(tokens.weights)) + 1).tolist(), len(tokens)}
    runs = []
    for start, end in itertools.pairwise(sorted(edges.union(*(media[:2] for media in tokens.media)))):
        if picture := pictures.get(start):
            runs.append(f"[{picture.name}: {picture.width} x {picture.height}, {counted(end - start, 'token')}]")
            continue
        # Decoded after the token before it, since some decoders strip the space that a text begins with.
        before, text = decode(max(start - 1, 0), start), decode(max(start - 1, 0), end)
        text = text[len(before) :] if text.startswith(before) else decode(start, end)
        if (hidden := len(text) - _RUN_CHARACTERS) > 100:
            half = _RUN_CHARACTERS // 2
            text = f"{text[:half]} [... {hidden:,} characters ...] {text[-half:]}"
        text = printable(text).replace(OPEN, "\\u27e6").replace(CLOSE, "\\u27e7")
        if weight := tokens.weights[start]:
            text = f"{OPEN}{text}{CLOSE}" + (f"(weight {weight:g})" if weight != 1 else "")
            text = f"{_GREEN}{text}{_RESET}" if colour else text
        runs.append(text)
    return "".join(runs).removesuffix("\n")


@define
class _Survey:
    lengths: list[int] = field(factory=list)
    examples: Counter[str] = field(factory=Counter)
    targets: Counter[str] = field(factory=Counter)


def _survey(corpora: list[Input], tokenizer: Tokenizer, config: DataConfig, kind: Kind, stride: int) -> _Survey:
    """Encode the rows once, and those that are too long again under each truncation."""
    methods = [method for method in get_args(Truncation) if method != "split" or kind == "sequence"]
    encoders = {method: Encoder(tokenizer, replace(config, truncation=method), kind) for method in methods}
    survey = _Survey()
    for corpus in corpora:
        preparer = Preparer(corpus, tokenizer.source, config, [kind])
        rows = itertools.islice(preparer.rewritten(rows_of(corpus)), 0, None, stride)
        for batch in batches(rows, stop_at_error=False):
            contents = [row.content for entry in batch for row in preparer.parse(entry, Prepared(0, ""))]
            whole = encoders["drop"].encode(contents)
            survey.lengths += [outcome.length for outcome in whole if outcome.length]
            long = [c for c, outcome in zip(contents, whole, strict=True) if outcome.length > encoders["drop"].limit]
            for method, encoder in encoders.items():
                outcomes = whole if method == "drop" else whole + encoder.encode(long)
                kept = [example for outcome in outcomes for example in outcome.examples]
                survey.examples[method] += len(kept)
                survey.targets[method] += sum(count_targets(sequence) for example in kept for sequence in example)
    return survey


def _histogram(lengths: list[int]) -> list[str]:
    """Bins end at powers of two, as limits usually do."""
    if not lengths:
        return []
    bins = Counter((length - 1).bit_length() for length in lengths)
    lines = []
    for power in range(min(bins), max(bins) + 1):
        bar = "#" * -(-_BAR * bins[power] // max(bins.values()))
        lines.append(f"  {2**power // 2 + 1:>9,} to {2**power:<9,} {bins[power]:>9,} {bar}".rstrip())
    middle, high = np.percentile(lengths, [50, 99], method="higher")
    return [*lines, f"  least {min(lengths):,}, median {middle:,}, 99th percentile {high:,}, most {max(lengths):,}"]
