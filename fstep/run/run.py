"""A run from its loaded weights to its export. `fstep train` and `fstep.train` are both thin layers on `train`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import msgspec
from msgspec.structs import replace

from fstep import secrets
from fstep.core.state import Params, TrainState
from fstep.errors import InputError
from fstep.models import exporting
from fstep.run import (
    announcement,
    diagnosis,
    history,
    places,
    publishing,
    recipe,
    restoring,
    saving,
    schedule,
    setup,
    streaming,
    terminators,
    tracking,
)
from fstep.run.callbacks import DIVERGED, Callback, Control, Evaluator, Logger, StepInfo, Stopper, UserCallbacks
from fstep.run.console import ProgressBar, note
from fstep.run.loop import Loop
from fstep.run.memory import Retry
from fstep.run.metrics import Meter
from fstep.run.preflight import Preflight
from fstep.run.record import READER, Record
from fstep.run.recovery import Rescue, listening


class Outcome(NamedTuple):
    """How `train` ended."""

    run: "Run"
    row: Mapping[str, Any] | None
    """The metrics of the last step, if it took any."""
    signals: list[int]
    """Those that came, and waited for the end of a step."""


def train(ready: Preflight, stopper: Stopper, second_interrupt: Any, callbacks: Sequence[Callback] = ()) -> Outcome:
    """Load the weights and train until the end or a stop, with progress on the screen. `Run.finish` then exports.

    `second_interrupt` is the handler of a second Ctrl-C.
    """
    announcement.describe_data(ready)
    run = Run(ready)
    run.begin()
    bar = ProgressBar(ready.done, ready.inputs.steps) if ready.mesh.rank == 0 else None
    row = None
    with listening(stopper, second_interrupt) as signals:
        for info in run.steps(stopper, callbacks, bar):
            row = info.metrics
        ready.mesh.group.on_first_rank(ready.folder.finish_upload)  # here a repeated signal does not cut it short
    return Outcome(run, row, signals)


class Run:
    """A run with its weights loaded. It prints nothing and installs no signal handler.

    Every rank makes one, and calls the same methods.
    """

    def __init__(self, ready: Preflight) -> None:
        inputs = ready.inputs
        mesh = ready.mesh
        self._ready = ready
        self._folder = ready.folder
        self._group = mesh.group
        # The starting params outlive this call only where the objective keeps them as its reference.
        self.plan, self.model, params = setup.make_model(ready.config, ready.source, mesh, inputs, ready.past)
        if not ready.past and (taught := terminators.made_learnable(ready, self.model, params)):
            del self.model, params
            self.plan, self.model, params = setup.make_model(*taught, mesh, inputs)
        self.plan = replace(self.plan, earlier_decays=schedule.earlier_decays(ready.config, ready.past, ready.done))
        if ready.past:
            self.plan = self.plan.after(ready.past.plan, ready.done)
        config = self.plan.config
        self._kept: list[int] = []
        earlier = ready.folder if ready.past else None
        self._baseline = publishing.baseline(self.model, params, inputs.train[:4], earlier)
        self.objective = setup.make_objective(config, inputs, self.model, params, mesh)
        self.state = setup.make_state(self.plan, self.model, params, self.objective, mesh, ready.latest)
        self._trackers: list[tracking.Tracked] = []
        self._patience = history.Patience(config, ())
        asked = ready.config.execution
        may_chunk = asked.chunked is not False and self.model.capabilities.packs_without_padding
        self._retry = Retry(self.model.execution, mesh, asked.recompute == "auto", may_chunk)

    def begin(self) -> None:
        """Store the plan, drop the metrics that are beyond the checkpoint, and start the trackers."""
        ready = self._ready
        config = self.plan.config
        folder = self._folder
        group = self._group
        announcement.announce(ready, self.plan, self.model, self.state)
        diagnosis.warn_of_split_dependence(config, self.model, self.objective, self.state, ready.inputs.train)
        self._kept = group.from_first_rank(lambda: saving.still_kept(config.checkpoint, ready.past, folder))
        group.on_first_rank(self._write_folder)
        if config.eval and config.eval.patience:
            metric = self._patience.metric
            rows = group.from_first_rank(lambda: [row for row in history.read(folder) if metric in row])
            self._patience = history.Patience(config, rows)
        self._trackers = group.on_first_rank(lambda: tracking.start(ready.trackers, folder, self.state.step)) or []
        folder.start_upload()

    def steps(
        self, stopper: Stopper, callbacks: Sequence[Callback] = (), bar: ProgressBar | None = None
    ) -> Iterator[StepInfo]:
        """Run the loop with the built-in callbacks around the user's. The last step is saved."""
        config = self.plan.config
        inputs = self._ready.inputs
        mesh = self._ready.mesh
        folder = self._folder
        first_ranks_folder = folder if mesh.rank == 0 else None
        latest: StepInfo | None = None

        def take_state(info: StepInfo) -> None:
            nonlocal latest
            latest = info
            self.state = info.state
            self._store_lowered_settings(info)

        def stop_at_end(info: StepInfo) -> Control:
            self._patience.see(info.metrics)
            return Control(stop=self.ended)

        def keep_asked_checkpoint(info: StepInfo) -> None:
            if info.save:  # a callback asked for this checkpoint
                self._kept.append(info.step)
                mesh.group.on_first_rank(lambda: folder.write_record(self._record()))

        def save_after_error(state: TrainState) -> None:
            if latest:  # its evaluation may be what failed
                logger(latest)
            saver.rescue(state)

        checkpoints = replace(config.checkpoint, every=inputs.interval(config.checkpoint.every))
        with (
            Logger(first_ranks_folder, self._trackers, bar, config.log.every, self.state.step) as logger,
            saving.Saver(checkpoints, folder, mesh, self._kept) as saver,
            self.loop() as loop,
            Rescue(mesh, lambda: loop.state, save_after_error) as rescue,
            stopper.giving_up(),
        ):
            evaluator = Evaluator(config, inputs, self.model, self.objective, self._retry)
            self._catch_up(evaluator, logger, saver)
            # The row precedes the save: a resume drops rows beyond its checkpoint, but cannot add a missing one.
            in_order: list[Callback] = [
                rescue.guarding()(take_state),
                rescue.guarding()(evaluator),
                UserCallbacks(callbacks, mesh),
                stopper,
                stop_at_end,
                streaming.Follower(inputs.windows, self.state, self.model.tokenizer, first_ranks_folder),
                logger,
                keep_asked_checkpoint,
                saver,
            ]
            if not self.ended:
                yield from loop.steps(in_order, stopper.look_for_faults, rescue.guarding)
            logger.ended = self.ended

    def loop(self) -> Loop:
        """Make a loop from this run's state. Its steps alone neither log nor save."""
        config = self.plan.config
        inputs = self._ready.inputs
        meter = Meter(config, inputs, self.model, self.state.params, self._ready.mesh)
        return Loop(self.state, inputs, self.model, self.objective, self._retry, meter, config.objective.room)

    @property
    def ended(self) -> bool:
        """Whether the run has taken its last step, or has stopped early for good."""
        return self.state.step >= self._ready.inputs.steps or self._patience.exhausted

    def finish(self, stopper: Stopper) -> bool:
        """Export if the run has reached its end, or else say why it has not."""
        config = self.plan.config
        folder = self._folder
        steps = self._ready.inputs.steps
        if not self.ended or stopper.gave_up or stopper.reason == DIVERGED:
            note("stopped", stopper.explain(self.state.step, steps))
            announcement.warn_of_skipped_steps(folder)
            return False
        step, params = self.result()
        outputs = exporting.outputs(self.model, params, self._baseline.sequences)
        evidence = publishing.Evidence(*self._baseline, outputs)
        try:
            publishing.publish(self.model, params, folder, step, config.seed, folder.export, config.export, evidence)
        except InputError as error:
            raise InputError(
                f"{error}\nThe run is saved, and an earlier export is whole. The same command exports without training "
                "again, and takes other settings, such as export.dtype=fp32."
            ) from error
        exported = history.export_record(config, steps, step)
        self._group.on_first_rank(lambda: folder.write_record(replace(self._record(), exported=exported)))
        self._group.on_first_rank(folder.finish_upload)
        when = f"at step {self.state.step}"
        if self.state.step < steps:
            when += f", after {self._patience.waited} evaluation(s) with no gain in {self._patience.metric}"
        announcement.conclude(config, folder, when)
        return True

    def _record(self) -> Record:
        ready = self._ready
        planned = self.plan.config
        automatic = {key: getattr(planned.execution, key) for key in recipe.AUTOMATIC}
        stated = replace(
            ready.stated,
            model=replace(ready.stated.model, pictures=planned.model.pictures, trust_remote_code=False),
            optimizer=replace(ready.stated.optimizer, decay_steps=ready.written.get(schedule.KEY)),
            execution=replace(ready.stated.execution, **automatic),
        )
        return Record(
            config=msgspec.to_builtins(stated),
            written=ready.written,
            plan=replace(self.plan, config=places.as_written(planned, ready.places)),
            fingerprints=ready.hashes.fingerprints,
            origins=ready.hashes.origins,
            sources=ready.hashes.sources,
            places={**ready.places, **ready.held},
            kept=list(self._kept),
            secrets=secrets.digests(msgspec.to_builtins(stated)),
        )

    def _write_folder(self) -> None:
        ready = self._ready
        folder = self._folder
        folder.write_record(self._record())
        prompting = restoring.prompting_of(self.plan.config, ready.inputs.train, self.model.tokenizer)
        by_another_reader = bool(ready.past and ready.past.origins.get(READER) != ready.hashes.origins[READER])
        restoring.write_prompting(prompting, folder, by_another_reader)
        publishing.store_baseline(self._baseline, folder)
        folder.rewind(self.state.step or -1)

    def _store_lowered_settings(self, info: StepInfo) -> None:
        """Keep the settings that a retry has lowered, for a resume. Only a run of one rank lowers them."""
        config = self.plan.config
        execution = replace(config.execution, **attrs.asdict(info.model.execution))
        if execution != config.execution:
            lowered = replace(self.plan, config=replace(config, execution=execution))
            self.plan = lowered.after(self.plan, info.step - 1)
            self._folder.write_record(self._record())

    def _catch_up(self, evaluator: Evaluator, logger: Logger, saver: saving.Saver) -> None:
        """Make the evaluation that is owed: the baseline, or one that failed before this resume."""
        step = self.state.step
        if evaluator.is_due(step) and not saver.has_evaluation(step):
            findings = evaluator.evaluate(self.state, self.model.execution)
            self._group.on_first_rank(lambda: logger.add(findings))
            if step:
                saver.add(self.state, findings.metrics)
                self._patience.see({"step": step, **findings.metrics})

    def result(self) -> tuple[int, Params]:
        """The step and the params that the run stands for."""
        step = self._group.from_first_rank(self._folder.chosen_step) or self.state.step
        if step == self.state.step:
            return step, self.state.params
        return step, restoring.read_params(self._folder.checkpoint(step), self.model, self.state.params)
