"""What a config would train on, as text: a few examples, their lengths, and what each truncation would keep."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
from msgspec.structs import replace

from fstep.data.config import DataConfig, Kind, Truncation
from fstep.data.dataset import Dataset
from fstep.data.encode.encoder import Encoder, count_targets
from fstep.data.encode.tokenizer import Tokenizer
from fstep.data.example import Example, Tokens
from fstep.data.loader import dataset_of, resolve
from fstep.data.prepare import Prepared, Preparer, batches, rows_of
from fstep.data.read.columns import KINDS
from fstep.data.read.shards import RawCorpus
from fstep.data.records import counted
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
    """Describe a config's data. It fills the cache too, so the run that follows, in `output`, starts at once."""
    config, corpora = resolve(config, context_length, "data.path", {}, output)
    dataset = dataset_of(config, corpora, tokenizer, kinds, "data.path")
    sections = [dataset.summary()]
    if shown := [_show(example, dataset.kind, tokenizer, colour) for example in _first_examples(dataset, examples)]:
        sections += [f"Targets are between {OPEN} and {CLOSE}.", *shown]
    stride = math.ceil(len(dataset) / SAMPLE_EXAMPLES)
    return "\n\n".join([*sections, *_survey(corpora, Tokenizer(tokenizer), config, dataset.kind, stride)])


def _first_examples(dataset: Dataset, count: int) -> Iterator[Example]:
    """The first examples of each corpus, in turn."""
    starts = list(itertools.accumulate(dataset.sizes, initial=0))
    heads = [range(start, end)[:count] for start, end in itertools.pairwise(starts)]
    indices = [index for nth in itertools.zip_longest(*heads) for index in nth if index is not None]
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
    """Decode a sequence, with its targets marked and its pictures named."""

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
        before = decode(max(start - 1, 0), start)
        text = decode(max(start - 1, 0), end)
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


def _survey(
    corpora: list[RawCorpus], tokenizer: Tokenizer, config: DataConfig, kind: Kind, stride: int
) -> Iterator[str]:
    """Yield the sections on lengths and truncation, from one row in `stride`. Only long rows are encoded again."""
    methods = [method for method in get_args(Truncation) if method != "split" or kind == "sequence"]
    encoders = {method: Encoder(tokenizer, replace(config, truncation=method), kind) for method in methods}
    limit = encoders["drop"].limit
    lengths: list[int] = []
    examples, targets = Counter[str](), Counter[str]()
    for corpus in corpora:
        preparer = Preparer(corpus, tokenizer.source, config, [kind])
        rows = itertools.islice(preparer.rewritten(rows_of(corpus)), 0, None, stride)
        for batch in batches(rows, stop_at_error=False):
            contents = [row.content for entry in batch for row in preparer.parse(entry, Prepared(0, ""))]
            whole = encoders["drop"].encode(contents)
            lengths += [outcome.length for outcome in whole if outcome.length]
            long = [row for row, outcome in zip(contents, whole, strict=True) if outcome.length > limit]
            for method, encoder in encoders.items():
                outcomes = whole if method == "drop" else whole + encoder.encode(long)
                kept = [example for outcome in outcomes for example in outcome.examples]
                examples[method] += len(kept)
                targets[method] += sum(count_targets(sequence) for example in kept for sequence in example)

    sample = f", from one row in {stride}" if stride > 1 else ""
    yield "\n".join([f"Tokens a row, before truncation{sample}:", *_histogram(lengths)])
    if config.max_length:
        over = counted(sum(length > config.max_length for length in lengths), "row")
        lines = [f"{over} over max_length = {config.max_length:,}{sample}. Each truncation would keep:"]
        for method, count in examples.items():
            chosen = "  (chosen)" if method == config.truncation else ""
            lines.append(f"  {method:<6}{count:>12,} examples{targets[method]:>16,} targets{chosen}")
        yield "\n".join(lines)


def _histogram(lengths: list[int]) -> list[str]:
    """Draw a histogram. Its bins end at powers of two, as limits usually do."""
    if not lengths:
        return []
    bins = Counter((length - 1).bit_length() for length in lengths)
    lines = []
    for power in range(min(bins), max(bins) + 1):
        bar = "#" * math.ceil(_BAR * bins[power] / max(bins.values()))
        lines.append(f"  {2**power // 2 + 1:>9,} to {2**power:<9,} {bins[power]:>9,} {bar}".rstrip())
    median, high = np.percentile(lengths, [50, 99], method="higher")
    return [*lines, f"  least {min(lengths):,}, median {median:,}, 99th percentile {high:,}, most {max(lengths):,}"]
