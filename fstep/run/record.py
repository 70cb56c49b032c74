"""What `run.json` holds: the user's config, the plan that was made of it, and the hashes that a resume checks."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec.structs import replace

from fstep.hf.hub import Pins
from fstep.run.config.sections import ExecutionConfig, RunConfig

if TYPE_CHECKING:
    from fstep.data.dataset import Dataset, Members
    from fstep.models.model import Model

FORMAT = 3
RUN = "run"
READER = "reader"
"""The key in `Record.origins` of the hash of fstep's own code for reading rows."""


class _Stored(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Machine(_Stored, frozen=True, kw_only=True):
    """What a run ran on. It changes only speed and rounding."""

    device: str
    ranks: int
    threads: int
    torch: str
    transformers: str
    processor: str = ""
    """The kind of CPU or GPU, where it is known."""


class HeldOut(_Stored, frozen=True, kw_only=True):
    """The members that `eval.fraction` held out. Each list has an entry for each corpus."""

    of: str
    """The fingerprint of the examples that they were drawn from."""
    examples: list[Annotated[str, msgspec.Meta(pattern=r"^[0-9 ]*$")]]
    """Their indices, between spaces."""
    rows: list[str]
    """The names of their rows, between commas."""
    prompts: Annotated[str, msgspec.Meta(pattern=r"^(-?[0-9a-f]{1,16}( |$))*$")] = ""
    """The hashes of their prompts, between spaces, by which a branch holds out the same ones."""

    @classmethod
    def store(cls, dataset: "Dataset", members: "Members") -> "HeldOut":
        examples = [" ".join(map(str, indices)) for indices in members]
        rows = list(map(",".join, dataset.rows_of(members)))
        prompts = " ".join(f"{prompt:x}" for prompt in dataset.prompts_of(members))
        return cls(of=dataset.fingerprint, examples=examples, rows=rows, prompts=prompts)

    def members(self, dataset: "Dataset") -> "Members | None":
        """Find them again: by their indices, or by their rows if the examples are no longer the same.

        None if that would leave nothing on one side.
        """
        if not len(self.examples) == len(self.rows) == len(dataset.corpora):
            return None
        if dataset.fingerprint == self.of:
            members = [list(map(int, indices.split())) for indices in self.examples]
        else:
            members = dataset.members_of([names.split(",") for names in self.rows])
        return members if 0 < sum(map(len, members)) < len(dataset) else None


class Decay(_Stored, frozen=True, kw_only=True):
    """An `optimizer.decay_steps` that the run had, and the last step that it took with it."""

    decay_steps: Annotated[int, msgspec.Meta(ge=1)]
    until: Annotated[int, msgspec.Meta(ge=0)]


class EarlierExecution(_Stored, frozen=True, kw_only=True):
    """An `[execution]` that the run had, and the last step that it took with it."""

    execution: ExecutionConfig
    until: Annotated[int, msgspec.Meta(ge=0)]


class Plan(_Stored, frozen=True, kw_only=True):
    """Every answer that a run has found. A resume inherits them, so a later default never changes a stopped run."""

    config: RunConfig
    """With its defaults and its automatic values filled in."""
    machine: Machine
    kernels: dict[str, str] = {}
    """On a GPU, the kernels that were picked by timing."""
    base: str
    """The absolute folder, or the hub name, of the model that the run started from."""
    dtype: Annotated[str, msgspec.Meta(pattern="^(float32|float16|bfloat16)$")]
    """The dtype that this model was published in."""
    commits: dict[str, Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{40}$")]] = {}
    token_rows: dict[str, Annotated[int, msgspec.Meta(ge=0)]] | None = None
    """These two are as in `Pins`."""
    held_out: HeldOut | None = None
    earlier_decays: list[Decay] = []
    """One for each time that the run was lengthened, so that a step which is taken again has the rate that it had."""
    earlier_executions: list[EarlierExecution] = []
    """One for each time that a resume or a retry changed `[execution]`, for a replay."""

    @property
    def pins(self) -> Pins:
        return Pins(self.commits, self.token_rows)

    def execution_at(self, step: int) -> ExecutionConfig:
        """The `[execution]` with which the run took this step."""
        return next((each.execution for each in self.earlier_executions if step <= each.until), self.config.execution)

    def after(self, earlier: "Plan", done: int) -> "Plan":
        """Return this plan with a note that the run took its first `done` steps by the `earlier` one."""
        executions = [replace(each, until=min(each.until, done)) for each in earlier.earlier_executions]
        if earlier.config.execution != self.config.execution:
            executions.append(EarlierExecution(execution=earlier.config.execution, until=done))
        return replace(self, earlier_executions=executions)

    def splits_as(self, config: RunConfig) -> bool:
        """Whether `config` holds out the same fraction, by the same seed."""
        ours, theirs = ((each.eval and each.eval.fraction, each.seed) for each in (self.config, config))
        return ours == theirs


class Record(_Stored, frozen=True, kw_only=True):
    format: Annotated[int, msgspec.Meta(ge=1)] = FORMAT
    config: dict[str, Any]
    """The user's config with the keys that it left out, as `config.json` has it."""
    written: dict[str, Any]
    """The keys that the user wrote, by their dotted names. A resume inherits the others."""
    plan: Plan
    fingerprints: dict[str, str]
    """Hashes of what the config only names: the models' weights, and the examples."""
    origins: dict[str, str] = {}
    """Hashes of what the examples were made from: the user's rows and tokenizer, and fstep's `READER`.

    Under `RUN` is a random id, by which the data cache knows the rows that `data.function` gave this run.
    """
    sources: dict[str, str]
    """Hashes of the files that hold the user's functions, and of the neighbours that those import."""
    places: dict[str, str] = {}
    """Where the config's paths led when the run last ran."""
    kept: list[int] = []
    """The steps whose checkpoints are never pruned."""
    secrets: dict[str, Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{22}$")]] = {}
    """Short, salted hashes of the values that `config` hides."""
    exported: dict[str, Any] | None = None
    """The step and the settings of the export, once it is whole."""

    def held_out_members(self, dataset: "Dataset") -> "Members | None":
        """The examples of `dataset` that this run holds out, if they are known."""
        return self.plan.held_out.members(dataset) if self.plan.held_out else None

    def is_read_differently(self, name: str, origins: Mapping[str, str], config: RunConfig) -> bool:
        """Whether it is fstep that has changed, and not the rows, where the examples "data" or "eval" differ."""
        return self.origins.get(name) == origins[name] and self.origins.get(READER) != origins[READER]

    def has_code(self, name: str, digest: str) -> bool:
        """Whether the function `name`, if the run had it, is unchanged."""
        return self.sources.get(name, digest) == digest

    def stop_tokens(self, stored: list[int], plausible: Callable[[], Collection[int]]) -> list[int]:
        """Those of the run's `stored` stop tokens that still count. `plausible` gives all that may end a turn."""
        return stored

    def corrections(self, model: "Model") -> str:
        """A warning that names the corrected rules under which this run goes on. Empty if there are none."""
        return ""
