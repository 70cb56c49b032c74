"""A run with its weights loaded. `fstep train` and `fstep.train` are both thin layers on it."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from fstep.core.state import Params, TrainState
from fstep.errors import InputError
from fstep.kernels import choice
from fstep.models import exporting as check
from fstep.models.execution import Execution
from fstep.run import announcement, history, layout, publishing, setup, streaming, tracking
from fstep.run import diagnosis as split_check
from fstep.run import history as ending
from fstep.run import publishing as checking
from fstep.run import restoring as prompting
from fstep.run.agreement import on_first_rank
from fstep.run.callbacks import DIVERGED, Callback, Control, Evaluator, Logger, StepInfo, Stopper, UserCallbacks
from fstep.run.config.parsing import to_config
from fstep.run.console import ProgressBar, note
from fstep.run.loop import Loop
from fstep.run.memory import Retry
from fstep.run.metrics import Meter
from fstep.run.preflight import Preflight
from fstep.run.recovery import Rescue
from fstep.run.saving import Saver
from fstep.storage import checkpoint
from fstep.storage import files as atomic
from fstep.storage import tensors as trees


class Run:
    """It prints nothing and installs no signal handler. Every rank makes one, and calls the same methods."""

    def __init__(self, ready: Preflight) -> None:
        """The starting params outlive this only where the objective keeps them as its reference."""
        config, inputs, mesh, past = ready.config, ready.inputs, ready.mesh, ready.past
        machine = layout.machine(config.execution, mesh).items()
        earlier = to_config(past.config).execution if past and machine <= layout.of(past).items() else None
        if past:
            choice.adopt(past.layout.get("kernels", {}))
        self.config, self.model, params = setup.make_model(config, ready.source, mesh, inputs, earlier)
        self._baseline = checking.baseline(self.model, params, inputs.train[:4], ready.folder if past else None)
        self.objective = setup.make_objective(self.config, inputs, self.model, params, mesh)
        self.state = setup.make_state(self.config, self.model, params, self.objective, mesh, ready.latest)
        self._ready, self._trackers = ready, list[tracking.Tracked]()
        self._patience = ending.Patience(config, ())
        asked, can = config.execution, self.model.capabilities
        may_chunk = asked.chunked is not False and can.packed is not None and not can.pads
        self._retry = Retry(self.model.execution, mesh, asked.recompute == "auto", may_chunk)

    def begin(self) -> None:
        """Record the recipe, drop the metrics that are beyond the checkpoint, and start the trackers."""
        ready, config = self._ready, self.config
        folder, mesh = ready.folder, ready.mesh
        record = replace(
            ready.record, config=msgspec.to_builtins(config), layout=layout.describe(config.execution, mesh)
        )
        announcement.announce(ready, self.model, self.state, record)
        split_check.warn(config, self.model, self.objective, self.state, ready.inputs.train)
        with atomic.writing(folder.path, mesh.all_gather_json):
            if mesh.rank == 0:
                folder.write_record(record)
                prompts = prompting.of(ready.inputs.train, self.model.tokenizer, config.data.template_options)
                if record.conventions > 1 and (stop := config.objective.stop_tokens):
                    ids = self.model.tokenizer.convert_tokens_to_ids(list(stop))
                    prompts = replace(prompts, stop_tokens=sorted({*prompts.stop_tokens, *ids}))
                prompting.write(prompts, folder)
                checking.store(self._baseline, folder)
                folder.rewind(self.state.step or -1)
        if config.eval and config.eval.patience:
            rows = on_first_rank(mesh, lambda: [row for row in history.read(folder) if self._patience.metric in row])
            self._patience = ending.Patience(config, mesh.all_gather_json(rows)[0])
        self._trackers = on_first_rank(mesh, lambda: tracking.start(ready.trackers, folder, self.state.step)) or []

    def steps(
        self, stopper: Stopper, callbacks: Sequence[Callback] = (), bar: ProgressBar | None = None
    ) -> Iterator[StepInfo]:
        """Train until the end or a stop, and give each step once the callbacks have seen it. The last one is saved."""
        config, inputs, folder, mesh = self.config, self._ready.inputs, self._ready.folder, self._ready.mesh
        own_folder, execution = folder if mesh.rank == 0 else None, self.model.execution
        patience, info = self._patience, None

        def salvage(state: TrainState) -> None:
            if info:  # its evaluation may be what failed
                logger(info)
            saver.rescue(state)

        def is_last(info: StepInfo) -> Control:
            patience.see(info.metrics)
            return Control(stop=self.ended)

        with (
            Logger(own_folder, self._trackers, bar, config.log.every, self.state.step) as logger,
            Saver(config.checkpoint, folder, mesh) as saver,
            self.loop() as loop,
            Rescue(mesh, lambda: self.state, salvage) as rescue,
            stopper.giving_up(),
        ):
            evaluator = Evaluator(config, inputs, self.model, self.objective, self._retry)
            self._catch_up(evaluator, logger, saver)
            follower = streaming.Follower(inputs.windows, self.state, self.model.tokenizer, own_folder)
            # The row precedes the save: a resume drops rows beyond its checkpoint, but cannot add a missing one.
            ordered: list[Callback] = [UserCallbacks(callbacks, mesh), stopper, is_last, follower, logger, saver]
            stop = self.ended
            while not stop:
                with rescue.guarding():
                    info = loop.step(self.state, stopper.look_for_faults)
                    self.state = info.state
                    if info.model.execution != execution:
                        self._keep_for_resume(execution := info.model.execution)
                    info = info.after(evaluator(info))
                for callback in ordered:
                    info = info.after(callback(info))
                if info.error:
                    raise info.error
                stop = info.stop
                yield info
            logger.ended = self.ended

    def loop(self) -> Loop:
        """Its steps alone neither log nor save."""
        config, inputs = self.config, self._ready.inputs
        meter = Meter(config, inputs, self.model, self.state.params, self._ready.mesh)
        return Loop(inputs, self.model, self.objective, self._retry, meter, config.objective.room)

    @property
    def ended(self) -> bool:
        return self.state.step >= self._ready.inputs.steps or self._patience.exhausted

    def finish(self, stopper: Stopper) -> bool:
        """Export if the run has reached its end, or else say why it has not."""
        folder, mesh, steps = self._ready.folder, self._ready.mesh, self._ready.inputs.steps
        if not self.ended or stopper.gave_up or stopper.reason == DIVERGED:
            note("stopped", stopper.explain(self.state.step, steps))
            return False
        step, params = self._to_export()
        evidence = checking.Evidence(*self._baseline, check.outputs(self.model, params, self._baseline.sequences))
        try:
            publishing.publish(self.model, params, folder, step, folder.export, self.config.export, evidence)
        except InputError as error:
            raise InputError(
                f"{error}\nThe run is saved, and an earlier export is whole. The same command exports without training "
                "again, and takes other settings, such as export.dtype=fp32."
            ) from error
        with atomic.writing(folder.path, mesh.all_gather_json):
            if mesh.rank == 0 and (record := folder.record()):
                folder.write_record(replace(record, exported=ending.export_record(self.config, steps, step)))
        patience = self._patience
        why = f", after {patience.waited} evaluation(s) with no gain in {patience.metric}" * (self.state.step < steps)
        announcement.conclude(self.config, folder, f"at step {self.state.step}{why}")
        return True

    def _catch_up(self, evaluator: Evaluator, logger: Logger, saver: Saver) -> None:
        """Make the evaluation that is owed: the baseline, or one that failed before this resume."""
        step = self.state.step
        if evaluator.is_due(step) and not saver.has_evaluation(step):
            found = evaluator.evaluate(self.state, self.model.execution)
            on_first_rank(self._ready.mesh, lambda: logger.add(found))
            if step:
                saver.add(self.state, found.metrics)
                self._patience.see({"step": step, **found.metrics})

    def _to_export(self) -> tuple[int, Params]:
        """A run that may stop early exports its best checkpoint."""
        folder, mesh, state = self._ready.folder, self._ready.mesh, self.state
        best = folder.best() if self.config.eval and self.config.eval.patience else None
        steps = {path: step for step, path in folder.checkpoints().items()}
        step = mesh.all_gather_json(steps[best] if best else state.step)[0]
        if step == state.step:
            return step, state.params
        return step, checkpoint.load_params(folder.checkpoint(step), mesh.device, mesh, state.params)

    def _keep_for_resume(self, execution: Execution) -> None:
        """Only a run of one rank lowers its settings."""
        folder, settings = self._ready.folder, trees.unstructure(execution)
        if record := folder.record():
            config = record.config | {"execution": record.config["execution"] | settings}
            folder.write_record(replace(record, config=config, layout=record.layout | settings))
