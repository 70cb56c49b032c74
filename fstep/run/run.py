"""A run with its weights loaded. `fstep train` and `fstep.train` are both thin layers on it."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from fstep.models.execution import Execution
from fstep.run import layout, setup
from fstep.run.agreement import on_first_rank
from fstep.run.callbacks.evaluation import Evaluator
from fstep.run.callbacks.interface import Callback, Control, StepInfo
from fstep.run.callbacks.logging import Logger
from fstep.run.callbacks.saving import Saver
from fstep.run.callbacks.stopping import DIVERGED, Stopper
from fstep.run.callbacks.user import UserCallbacks
from fstep.run.config.parsing import to_config
from fstep.run.loop import Loop
from fstep.run.memory import Retry
from fstep.run.preflight import Preflight, export_record
from fstep.run.reports import announcement, tracking
from fstep.run.reports.console import ProgressBar
from fstep.run.reports.meter import Meter
from fstep.run.reports.notes import note
from fstep.run.results import prompting, publishing
from fstep.storage import atomic, checkpoint, trees
from fstep.validation.errors import InputError


class Run:
    """It prints nothing and installs no signal handler. Every rank makes one, and calls the same methods."""

    def __init__(self, ready: Preflight) -> None:
        """The starting params outlive this only where the objective keeps them as its reference."""
        config, inputs, mesh, past = ready.config, ready.inputs, ready.mesh, ready.past
        machine = layout.machine(config.execution, mesh).items()
        earlier = to_config(past.config).execution if past and machine <= past.layout.items() else None
        self.config, self.model, params = setup.make_model(config, ready.source, mesh, inputs.train.longest, earlier)
        if ready.latest:  # it was checked in choosing it
            self.state = checkpoint.load(ready.latest, device=mesh.device, mesh=mesh, like=params, check=False)
        else:
            self.state = setup.first_state(self.config, params, mesh)
        self.objective = setup.make_objective(self.config, inputs, self.model, params, mesh)
        self._ready, self._trackers = ready, list[tracking.Tracked]()
        self._retry = Retry(self.model.execution, mesh, may_recompute=config.execution.recompute == "auto")

    def begin(self) -> None:
        """Record the recipe, drop the metrics that are beyond the checkpoint, and start the trackers."""
        ready, config = self._ready, self.config
        folder, mesh = ready.folder, ready.mesh
        record = replace(
            ready.record, config=msgspec.to_builtins(config), layout=layout.describe(config.execution, mesh)
        )
        announcement.announce(ready, self.model, self.state, record)
        with atomic.writing(folder.path, mesh.all_gather_json):
            if mesh.rank == 0:
                folder.write_record(record)
                prompts = prompting.of(ready.inputs.train, self.model.tokenizer, config.data.template_options)
                prompting.write(prompts, folder)
                folder.rewind(self.state.step)
        self._trackers = on_first_rank(mesh, lambda: tracking.start(ready.trackers, folder, self.state.step)) or []

    def steps(
        self, stopper: Stopper, callbacks: Sequence[Callback] = (), bar: ProgressBar | None = None
    ) -> Iterator[StepInfo]:
        """Train until the end or a stop, and give each step once the callbacks have seen it. The last one is saved."""
        config, inputs, folder, mesh = self.config, self._ready.inputs, self._ready.folder, self._ready.mesh
        meter = Meter(config, inputs, self.model, self.state.params, mesh)
        own_folder, execution = folder if mesh.rank == 0 else None, self.model.execution
        with (
            Logger(own_folder, self._trackers, bar, config.log.every, self.state.step, inputs.steps) as logger,
            Saver(config.checkpoint, folder, mesh) as saver,
            Loop(inputs, self.model, self.objective, self._retry, meter, config.objective.room) as loop,
        ):
            # The row precedes the save: a resume drops rows beyond its checkpoint, but cannot add a missing one.
            ordered: list[Callback] = [
                Evaluator(config, inputs, self.model, self.objective, self._retry),
                UserCallbacks(callbacks, mesh),
                stopper,
                lambda info: Control(stop=info.step == inputs.steps),
                logger,
                saver,
            ]
            stop = self.state.step >= inputs.steps
            while not stop:
                info = self._step(loop, saver)
                if info.model.execution != execution:
                    self._keep_for_resume(execution := info.model.execution)
                for callback in ordered:
                    info = info.after(callback(info))
                if info.error:
                    raise info.error
                stop = info.stop
                yield info

    def finish(self, stopper: Stopper) -> bool:
        """Export if the run has reached its end, or else say why it has not."""
        folder, steps = self._ready.folder, self._ready.inputs.steps
        if self.state.step < steps or stopper.reason == DIVERGED:
            note("stopped", stopper.explain(self.state.step, steps))
            return False
        publishing.publish(self.model, self.state.params, folder, steps, folder.export, self.config.export)
        with atomic.writing(folder.path, self._ready.mesh.all_gather_json):
            if self._ready.mesh.rank == 0 and (record := folder.record()):
                folder.write_record(replace(record, exported=export_record(self.config, steps)))
        announcement.conclude(self.config, folder, f"at step {steps}")
        return True

    def _step(self, loop: Loop, saver: Saver) -> StepInfo:
        """An error, in a reward function say, costs no finished step: if the state is still whole, it is saved."""
        try:
            info = loop.step(self.state)
        except Exception as error:
            everywhere = self._ready.mesh.size == 1 or (isinstance(error, InputError) and not error.only_this_rank)
            if self.state.step and not self.state.donated and everywhere:
                saver.save(self.state)
            raise
        self.state = info.state
        return info

    def _keep_for_resume(self, execution: Execution) -> None:
        """Only a run of one rank lowers its settings."""
        folder, settings = self._ready.folder, trees.unstructure(execution)
        if record := folder.record():
            config = record.config | {"execution": record.config["execution"] | settings}
            folder.write_record(replace(record, config=config, layout=record.layout | settings))
