"""`fstep eval MODEL --tasks`: lm-evaluation-harness on a run, a checkpoint or any model."""

import contextlib
import json
import sys
from argparse import Namespace
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import attrs

from fstep import extras, settings
from fstep.errors import InputError, suggest
from fstep.hf.config import check_name
from fstep.run.config import parsing
from fstep.run.config.sections import ExecutionConfig
from fstep.run.folder import SavedRun, find

_KEYS = ("execution.device", "execution.precision", "execution.microbatch_tokens", "model.trust_remote_code")
_BUDGET = 4096  # without gradients a token takes little memory, and a larger forest shares more


def refuse_their_options(arguments: Namespace) -> None:
    for name, value in {"shots": arguments.shots, "limit": arguments.limit, "chat": arguments.chat or None}.items():
        if value is not None:
            raise InputError(f"--{name} is for --tasks. Add that, or leave it out.")


def checked(arguments: Namespace) -> Callable[[], None]:
    """Check the arguments without importing torch, and return the work."""
    if not find_spec("lm_eval"):
        raise InputError(extras.needs("--tasks", "tasks"))
    if not settings.is_url(arguments.config):
        check_name(arguments.config, "fstep eval")
    for override in arguments.overrides:
        if override.partition("=")[0] not in _KEYS:
            raise InputError(f"{override!r:.80} has no effect on --tasks, which takes only {', '.join(_KEYS)}.")
    tree: dict[str, Any] = {"execution": {}, "model": {}}
    parsing.override(tree, *arguments.overrides)
    execution = settings.convert(tree["execution"], ExecutionConfig, "execution.")
    trust = tree["model"].get("trust_remote_code") is True
    saved = find(arguments.config, arguments.step, trust)
    opened = {"model": arguments.config, "device": execution.device, "precision": execution.precision, "image": []}
    given = Namespace(**vars(arguments), **opened, trust_remote_code=trust)
    return lambda: _evaluate(given, saved, execution.microbatch_tokens or _BUDGET)


def _evaluate(arguments: Namespace, saved: SavedRun | None, budget: int) -> None:
    import lm_eval

    from fstep.cli.answering import Answerer
    from fstep.run.harness import HarnessModel

    answerer = Answerer(arguments, saved)
    with contextlib.redirect_stdout(sys.stderr):  # the JSON stands alone there
        manager, tasks = _open_tasks(arguments.tasks)
        model, params = answerer.load()
        model = attrs.evolve(model, execution=attrs.evolve(model.execution, microbatch_tokens=budget))
        ours = HarnessModel(model, params, answerer.stop, answerer.data.template_options)
        options = {"num_fewshot": arguments.shots, "limit": arguments.limit, "apply_chat_template": arguments.chat}
        try:
            evaluated = lm_eval.simple_evaluate(ours, tasks=tasks, task_manager=manager, log_samples=False, **options)
        except (ValueError, AssertionError) as error:  # so it refuses a task, as one with fewer rows than --shots
            raise InputError(
                f"--tasks: the harness has stopped with {error!r:.300}. Check the task, and --shots."
            ) from error
    row = {
        f"{task}/{key.removesuffix(',none')}": value
        for task, figures in evaluated["results"].items()
        for key, value in figures.items()
        if "," in key and isinstance(value, int | float)
    }
    print(json.dumps({"step": saved.step if saved else None, **row}, indent=2))


def _open_tasks(names: list[str]) -> tuple[Any, list[Any]]:
    """Load the tasks with their rows, so that a fault shows before the model loads."""
    from lm_eval.tasks import TaskManager

    files = [name for name in names if Path(name).suffix in (".yaml", ".yml")]
    manager = TaskManager(include_defaults=files != names)  # listing the harness's own takes seconds
    tasks: list[Any] = []
    for name in names:
        if name in files and not Path(name).is_file():
            raise InputError(f"--tasks: there is no file {name}.")
        if name not in files and name not in manager.all_tasks:
            raise InputError(f"--tasks: the harness has no task {name!r}. {suggest(name, manager.all_tasks):.300}")
        try:
            loaded = manager.load(name)
        except Exception as error:  # a task is a program that fetches its rows, and can fail in any way
            raise InputError(f"--tasks: {name} cannot be loaded: {error!r:.400}") from error
        for label, task in loaded["tasks"].items():
            for flag, why in ("UNSAFE_CODE", "executes the model's answers"), ("MULTIMODAL", "has pictures or sound"):
                if getattr(task, flag, False):
                    raise InputError(f"--tasks: {label} {why}. Run it on an export, with the harness's own command.")
        tasks += [loaded["groups"][name]] if name in loaded["groups"] else loaded["tasks"].values()
    return manager, tasks
