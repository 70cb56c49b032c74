"""A run's export, with its check, its Modelfile and its model card: at the run's end, and for `fstep export`.

The check loads the export in plain transformers or peft, and compares its outputs on a few sequences with the model's
before and after training. That shows how much of the training the export keeps. Where that is too little or too much,
wider dtypes are tried: the narrowest that passes is used, or is advised if the user chose the dtype.
"""

import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import torch
from msgspec.structs import asdict, replace
from torch import Tensor

from fstep.core.rank_group import RankGroup
from fstep.core.state import Params
from fstep.data.example import Example
from fstep.errors import InputError
from fstep.hf import export
from fstep.models import exporting
from fstep.models.model import Model
from fstep.run import card, history, metrics, modelfile, origin, restoring
from fstep.run.config.sections import ExportConfig
from fstep.run.console import note
from fstep.run.folder import RunFolder, SavedRun, is_adapter
from fstep.storage import owned

_CHECK_FILE = "check.json"
_CHECK_FORMAT = 1
_CHECKED_SEQUENCES = 4
_CHECKED_TOKENS = 96  # of each
KEPT_TOLERANCE = (0.9, 1.1)
"""The share of training's change that an export must keep."""
PARAGRAPH = (
    "The ferry leaves at half past seven, so we should be at the harbour by seven. If 3 tickets cost 27 euros, then "
    "one costs 9. Question: why does ice float? Answer: because water expands as it freezes, and ice is less dense.\n"
    "def mean(values):\n    return sum(values) / len(values)\n"
)
"""The text that checks the export of a run that stored no sequences."""
_BASE_IN_STORE = (
    "The adapter's base lies in its run, in an object store, which peft cannot read. To use it without fstep on "
    "another machine, write a whole model with fstep export --merge."
)


class Baseline(NamedTuple):
    """Some sequences, and their `exporting.outputs` before training."""

    sequences: exporting.Ids
    start: Tensor | None


class Evidence(NamedTuple):
    """A baseline, and the same outputs after training."""

    sequences: exporting.Ids
    start: Tensor | None
    trained: Tensor


class _Verdict(NamedTuple):
    """What the check found. One that could not be made has neither passed nor needs a remedy."""

    report: str
    warning: str = ""
    passed: bool = False
    needs_remedy: bool = False


class _StoredBaseline(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: int
    sequences: list[Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(min_length=2)]]
    start: list[float] | None = None


def check_possible(has_adapter: bool, options: ExportConfig) -> None:
    """Refuse, before the slow work, an export that the installed libraries could not write."""
    if options.merge or not has_adapter:
        export.check_whole()


def export_run(saved: SavedRun, path: Path, options: ExportConfig, original_base: bool) -> Evidence:
    """Export a saved run, and return what it was checked by.

    It works on the CPU, so that a run which is going on keeps its device.
    """
    check_possible(saved.config.lora is not None, options)
    device = torch.device("cpu")
    model, params, start = restoring.restore(saved, device)
    stored = _read_baseline(saved.folder)
    sequences = stored.sequences or paragraph(model)
    before = stored.start if start else None
    if start and (before is None or saved.config.model.quantize):  # another device may have chosen other 4-bit codes
        before = exporting.outputs(model, start, sequences)
    del start
    evidence = Evidence(sequences, before, exporting.outputs(model, params, sequences))
    if original_base:
        del model, params
        model, params = restoring.restore(saved, device, quantized=False)[:2]
    publish(model, params, saved.folder, saved.step, saved.config.seed, path, options, evidence, original_base)
    note("exported", f"{saved.describe()}, to {path}")
    card.say_how_to_load(path, model.info.head == "reward", str(path))
    if skipped := history.skipped_steps(saved.folder, saved.step):
        note("warning", skipped)
    return evidence


def publish(
    model: Model,
    params: Params,
    folder: RunFolder,
    step: int,
    seed: int,
    path: Path,
    options: ExportConfig,
    evidence: Evidence,
    original_base: bool = False,
) -> None:
    """Write a run's export, check it, and add its Modelfile and its card. On a mesh every rank calls it."""
    stop_tokens = restoring.stop_tokens(folder, model.tokenizer)
    remarks = write_checked(model, params, path, options, evidence, stop_tokens, seed, original_base)
    if model.ranks.rank:
        return
    restoring.describe_prompting(path, folder)
    assert folder.record is not None
    template_options = folder.record.plan.config.data.template_options
    remarks["ollama"] = modelfile.add(path, model, restoring.read_prompting(folder).chat, template_options, stop_tokens)
    if folder.mirror and is_adapter(path) and (base := folder.held(model.pretrained.base)):
        if path == folder.export:  # it is uploaded, and the cache's path means nothing on another machine
            origin.name_base(path, folder.shown(base))
        remarks["base"] = _BASE_IN_STORE
    for label, text in remarks.items():
        note(label, text)
    text = card.compose(folder, step, path, model.pretrained.base, model.info.head == "reward", remarks.values())
    owned.write_file(path, card.FILE, text.encode())


def write_checked(
    model: Model,
    params: Params,
    path: Path,
    options: ExportConfig,
    evidence: Evidence,
    stop_tokens: Sequence[int],
    seed: int,
    original_base: bool,
) -> dict[str, str]:
    """Write an export, in a dtype that passes its check if that is left open. Returns remarks on it, by their labels.

    With `original_base`, `model` has the weights that the run quantized.
    """
    group = model.ranks.group
    quantized = exporting.is_quantized_by_us(model)
    has_other_base = original_base or (quantized and not options.merge)
    is_automatic = options.dtype == "auto"
    options = replace(options, dtype="source") if is_automatic else options

    def write(path: Path, options: ExportConfig) -> None:
        exporting.export(model, params, path, stop_tokens=stop_tokens, seed=seed, **asdict(options))

    def attempt(path: Path, options: ExportConfig) -> _Verdict:
        write(path, options)
        return _Verdict(*group.from_first_rank(lambda: _check(model, evidence, path, options)))

    verdict = attempt(path, options)
    remarks = {"qlora": _qlora_remark(quantized, options.merge, original_base)}
    remedy = "Merge it into the 4-bit weights that trained: export.merge=true, or fstep export --merge alone."
    if verdict.needs_remedy and not has_other_base:
        candidates = _candidates(model, options, is_automatic)
        passing = _first_passing(attempt, candidates, path.with_name(f".{path.name}.trial"), group)
        remedy = _advice(options, passing and passing[0])
        if passing and is_automatic:
            remarks["dtype"] = f"The export is in {passing[0].dtype}, since it failed its check in its base's dtype."
            options, verdict = passing
            write(path, options)
    if changes := owned.description(path).get("changes"):
        remarks["changed"] = f"Beside its weights, the export differs from its base in: {'; '.join(changes)}."
    remarks["check"] = verdict.report
    remarks["warning"] = f"{verdict.warning} {remedy}" if verdict.needs_remedy else verdict.warning
    return {label: text for label, text in remarks.items() if text}


def _qlora_remark(quantized: bool, merge: bool, original_base: bool) -> str:
    if original_base:
        return "The adapter is merged into the original weights of its base, not the 4-bit ones that it trained on."
    if not quantized:
        return ""
    if merge:
        return "The adapter is merged into the 4-bit weights that it trained on, dequantized."
    return "The adapter trained on its base in 4 bits (NF4). On the original weights its outputs differ."


def _check(model: Model, evidence: Evidence, path: Path, options: ExportConfig) -> _Verdict:
    """Load the export as its card says, and compare its outputs with those of the model that trained."""
    reward = model.info.head == "reward"
    library = exporting.loader(path, reward).library
    vision = model.capabilities.vision
    needed = 1.25 * 4 * sum(param.numel() for param in model.meta_model.module.parameters())
    free = metrics.free_host_memory()
    if needed > free:
        sizes = f"{needed / 1e9:.1f} GB of host memory, and {free / 1e9:.1f} GB are free"
        return _Verdict(f"The export's check was skipped: it needs {sizes}.")
    arguments = path, reward, evidence.sequences, model.pretrained.trust
    try:
        exported = exporting.outputs_of_export(*arguments, vision.processor.sample if vision else None)
        is_finite = exported.isfinite().all()
        # transformers runs a whole model in its stored dtype, and some models' activations overflow fp16.
        if is_finite and options.dtype == "fp16" and library == "transformers":
            is_finite = exporting.outputs_of_export(*arguments, None, torch.float16).isfinite().all()
    except Exception as error:  # the export is whole, and a run must not fail to finish over a remark on it
        note("warning", f"plain {library} could not run the export here: {error!r:.200}")  # not for the card
        return _Verdict("The export could not be checked.", "Load it yourself before you remove the run.")
    if not is_finite:
        report = f"In plain {library}, the export's outputs are not finite."
        if evidence.trained.isfinite().all():
            return _Verdict(report, "The export is of no use.", needs_remedy=True)
        return _Verdict(report, "The export is of no use. Export an earlier checkpoint.")

    comparison = exporting.compare(evidence.start, evidence.trained, exported)
    count = comparison.outputs
    what = f"the scores of {count} sequence(s)" if reward else f"the log-probabilities of {count} tokens"
    what += " (a picture's among them)" if vision else ""
    distance = f"{comparison.distance:.2g}"
    if comparison.kept is None:
        unchanged = "" if comparison.change is None else " Training has not changed them."
        return _Verdict(
            f"In plain {library}, {what} lie {distance} from the trained ones (RMS).{unchanged}", passed=True
        )
    report = (
        f"In plain {library}, the export keeps {comparison.kept:.0%} of what training changed.\n"
        f"Training moved {what} by {comparison.change:.2g}, and the export's lie {distance} from them (RMS)."
    )
    if KEPT_TOLERANCE[0] <= comparison.kept <= KEPT_TOLERANCE[1]:
        return _Verdict(report, passed=True)
    return _Verdict(report, "The export is not the model that was evaluated.", needs_remedy=True)


def _candidates(model: Model, options: ExportConfig, is_automatic: bool) -> list[ExportConfig]:
    """The settings that round less than `options`, the smallest export first."""
    assert options.dtype != "auto"
    wider = [replace(options, dtype=dtype) for dtype in exporting.wider_dtypes(model, options.dtype, options.merge)]
    may_round_otherwise = wider and options.rounding == "nearest" and not is_automatic
    return [replace(options, rounding="stochastic"), *wider] if may_round_otherwise else wider


def _first_passing(
    attempt: Callable[[Path, ExportConfig], _Verdict], candidates: Iterable[ExportConfig], trial: Path, group: RankGroup
) -> tuple[ExportConfig, _Verdict] | None:
    """Export with each of `candidates` to the folder `trial`, until one passes the check. The folder is removed."""
    for options in candidates:
        verdict = None
        with suppress(InputError):  # a weight overflows fp16, or the disk has no room for the trial
            verdict = attempt(trial, options)
        group.on_first_rank(lambda: shutil.rmtree(trial, ignore_errors=True))
        if verdict and verdict.passed:
            return options, verdict
    return None


def _advice(options: ExportConfig, passing: ExportConfig | None) -> str:
    """What to do about an export that fails its check. `passing` are settings with which a trial passed it."""
    if passing is None:
        return "No wider dtype was found to mend that, so the two may compute differently. fstep verify tests that."
    key, value = ("dtype", passing.dtype) if passing.dtype != options.dtype else ("rounding", passing.rounding)
    return f"A trial passed the check with export.{key}={value}. Set that, or use fstep export --{key} {value}."


def baseline(model: Model, start: Params, examples: Iterable[Example], earlier: RunFolder | None) -> Baseline:
    """Compute the check's baseline on a run's first start. A later start reads it from the folder, `earlier`."""
    stored = _read_baseline(earlier) if earlier else Baseline([], None)
    if stored.sequences and stored.start is not None:
        return stored
    sequences = stored.sequences or _sequences_of(examples) or paragraph(model)
    return Baseline(sequences, exporting.outputs(model, start, sequences))


def _sequences_of(examples: Iterable[Example]) -> exporting.Ids:
    """Take from each sequence the tokens that lead up to its last target, and come after its pictures."""
    sequences = []
    for tokens in (tokens for example in examples for tokens in example.sequences):
        end = int(tokens.targets[-1]) + 1 if len(tokens.targets) else len(tokens)
        start = max(0, end - _CHECKED_TOKENS, *(media.end for media in tokens.media if media.end < end))
        if end - start > 1:
            sequences.append(tokens.ids[start:end].tolist())
    return sequences[:_CHECKED_SEQUENCES]


def paragraph(model: Model) -> exporting.Ids:
    """The tokens of `PARAGRAPH`, as the check's one sequence."""
    return [model.tokenizer.encode(PARAGRAPH)[: model.info.context_length]]


def store_baseline(baseline: Baseline, folder: RunFolder) -> None:
    """Write `check.json`, so that `fstep export` needs none of the run's data, and a resume no pass of its base."""
    start = baseline.start.tolist() if baseline.start is not None and baseline.start.isfinite().all() else None
    stored = _StoredBaseline(_CHECK_FORMAT, [list(ids) for ids in baseline.sequences], start)

    def is_ours(_: bytes) -> bool:
        return not folder.past() or _read_baseline(folder).sequences == baseline.sequences

    owned.replace_file(folder.path / _CHECK_FILE, msgspec.json.encode(stored) + b"\n", is_ours)


def _read_baseline(folder: RunFolder) -> Baseline:
    advice = "Remove it: it only serves to check an export."
    stored = folder.read_json(_CHECK_FILE, _StoredBaseline, _CHECK_FORMAT, advice)
    if stored is None:
        return Baseline([], None)
    return Baseline(stored.sequences, None if stored.start is None else torch.tensor(stored.start, dtype=torch.float64))
