"""The command line. torch is imported only once the arguments and the config have been checked."""

import io
import json
import os
import re
import shlex
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from pathlib import Path

import attrs
from msgspec.structs import asdict

from fstep import settings
from fstep.cli import compare, convert, export, init, plot, process, tasks
from fstep.cli.arguments import parsers
from fstep.errors import InputError
from fstep.hf.config import check_name
from fstep.run import console, history, tracking
from fstep.run.config.parsing import refuse_flags
from fstep.run.folder import SavedRun, find, is_adapter, open_run, rebased, run_of_export
from fstep.run.mirror import local
from fstep.run.request import Request, from_file
from fstep.serving import listening
from fstep.storage import owned


class _LostRankError(Exception):
    """A collective has failed because another rank has ended."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser, commands = parsers()
    if not argv or argv[0] not in commands:
        parser.parse_args(argv)  # prints the help, the version or the mistake, and exits
    name = argv[0]
    arguments, unknown = commands[name].parse_known_intermixed_args(argv[1:])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if name == "train":  # for good, since Python flushes them once more as it exits
        sys.stdout, sys.stderr = console.lossy(sys.stdout), console.lossy(sys.stderr)
    process.label_warnings()
    try:
        if "overrides" in arguments:
            refuse_flags(unknown)
        if unknown:
            commands[name].error(f"unrecognized arguments: {' '.join(unknown)}")
        with console.showing():
            return _COMMANDS[name](arguments) or 0
    except InputError as error:
        if not _first_rank():
            time.sleep(2)  # if the first rank has the same error, it says so, and torchrun ends this one
        print(f"error: {error}", file=sys.stderr)
        return 2
    except _LostRankError:
        print("error: another rank has ended, and its own message says why.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        resumes = " The same command goes on from the last checkpoint." if name == "train" else ""
        print(f"\nInterrupted.{resumes}", file=sys.stderr)
        return 130


def _init(arguments: Namespace) -> None:
    path = arguments.file or Path(f"{arguments.kind}.toml")
    init.write(arguments.kind, path)
    console.note("wrote", f"{path}, and {init.SCHEMA} for editors")
    quoted = shlex.quote(str(path))
    console.note("next", f"set data.path in it, then\nfstep preview {quoted}\nfstep train {quoted}")


def _preview(arguments: Namespace) -> None:
    request = from_file(arguments.config, arguments.overrides)
    process.import_libraries()
    process.quieten_libraries()
    from fstep.cli.preview import show_preview

    show_preview(request, arguments.examples, arguments.card and 1e9 * arguments.card, arguments.ranks)


def _train(arguments: Namespace) -> int:
    request = from_file(arguments.config, arguments.overrides)
    tracking.check(request.located.log)
    if _first_rank():  # the run takes the folder itself, but only once torch is imported
        request.folder.check()
        with request.folder.locked():
            pass
    with _computing():
        from fstep.cli.train import train

        return train(request, arguments.stop_after)


def _plot(arguments: Namespace) -> None:
    plot.plot(arguments.runs, arguments.output, arguments.keys, arguments.x)
    console.note("wrote", str(arguments.output))


def _eval(arguments: Namespace) -> None:
    if arguments.tasks:
        _refuse_torchrun("eval --tasks")
        work = tasks.checked(arguments)
        with _computing():
            work()
        return
    tasks.refuse_their_options(arguments)
    name = arguments.config
    # Rows that are named here are all that is read, so the training rows need not be at hand.
    eval_paths = [override for override in arguments.overrides if re.match("eval.path=(?!null$)", override)]
    overrides = [f"data.{override[len('eval.') :]}" for override in eval_paths] + arguments.overrides
    saved = _to_evaluate(name, arguments.step)
    if saved:
        request = _run_request(saved, overrides)
    elif Path(name).is_file() or Path(name).suffix.lower() in (".toml", ".yaml", ".yml", ".json"):
        request = from_file(name, overrides)
    else:
        request = _model_request(local(name), overrides)
    with _computing():
        from fstep.cli.eval import evaluate

        evaluate(request, saved)


def _to_evaluate(name: str, step: int | str | None) -> SavedRun | None:
    """Find a run's weights. Its export is evaluated by the run's settings, as its checkpoints are."""
    folder = run_of_export(name)
    is_current = folder and folder.record and folder.record.exported
    saved = find(str(folder.path) if folder and is_current else name, step)
    if saved is None or step is not None:
        return saved
    objective = saved.config.objective
    if not (objective.keeps_reference or objective.method == "custom"):
        return attrs.evolve(saved, checkpoint=None) if folder else saved
    if saved.is_export and objective.keeps_reference:
        raise InputError(
            f"{name} has no checkpoint left, which {objective.kind} needs for its reference. To evaluate the export "
            f"with the SFT loss, give a copy of {saved.folder.shown(saved.folder.export)}, and eval.path=FILE."
        )
    return saved


def _replay(arguments: Namespace) -> None:
    folder, record = open_run(arguments.config)
    logged = history.by_step(folder, arguments.step)
    folder.fetch()
    then = asdict(record.plan.execution_at(arguments.step))
    latest = asdict(record.plan.config.execution)
    changed = {f"execution.{key}": then[key] for key in then if then[key] != latest[key] and key != "device"}
    request = _run_request(SavedRun(folder, record, 0, None), arguments.overrides, changed)
    with _computing():
        from fstep.cli.replay import replay

        replay(request, arguments.step, logged, arguments.json)


def _run_request(saved: SavedRun, overrides: list[str], changed: Mapping[str, object] | None = None) -> Request:
    """Read a run's stored config, for the folder where the run now is. Without torchrun, its layout is one process.

    `changed` replaces some of the stored values, by dotted key, before the user's `overrides` do.
    """
    keys = {**(changed or {}), "output": str(saved.folder.path), "model.name": saved.base}
    if saved.is_export:  # it has all that the other keys of [model] changed
        model = saved.config.model
        has_adapter = is_adapter(saved.folder.export)
        keys["lora"] = {} if has_adapter else None
        keys["model"] = {"name": str(saved.folder.export), "quantize": model.quantize if has_adapter else None}
        keys |= {f"model.{key}": getattr(model, key) for key in ("dropout", "router_balance", "pictures")}
    if "RANK" not in os.environ:
        keys |= {f"execution.{kind}_parallel": 1 for kind in ("tensor", "context", "expert")}
        keys["execution.shard_group"] = None
    implied = [f"{key}={json.dumps(value)}" for key, value in keys.items()]
    return from_file(str(saved.folder.path / "config.json"), implied + overrides, saved.folder)


def _model_request(name: str, overrides: list[str]) -> Request:
    """Make a config for evaluating a model that comes with none."""
    check_name(name, "fstep eval")
    if not any(override.startswith("data.path=") for override in overrides):
        raise InputError(f"{name} is not a run or a config. To evaluate it as a model, add eval.path=FILE.")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "config.json")
        trained = owned.description(Path(name).expanduser())
        data = {key: trained[key] for key in ("chat", "template_options") if trained.get(key)}
        path.write_text(json.dumps({"output": scratch, "model": {"name": name}, "data": data}))
        try:
            return from_file(str(path), overrides)
        except InputError as error:
            raise InputError(str(error).removeprefix(f"{path}: ")) from None


def _generate(arguments: Namespace) -> None:
    saved = _to_answer("generate", arguments)
    with _computing():
        from fstep.cli.generate import generate

        generate(arguments, saved)


def _chat(arguments: Namespace) -> None:
    saved = _to_answer("chat", arguments)
    with _computing():
        from fstep.cli.chat import chat

        chat(arguments, saved)


def _serve(arguments: Namespace) -> None:
    listening.require_web_server("fstep serve")
    saved = _to_answer("serve", arguments)
    key = os.environ.get("FSTEP_API_KEY", "").strip() or None
    if not (key or listening.is_loopback(arguments.host)):
        raise InputError(
            f"--host {arguments.host} lets other machines in, so it needs a key. Set FSTEP_API_KEY to one."
        )
    try:
        listener = listening.listen(arguments.host, arguments.port)
    except (OSError, UnicodeError) as error:
        place = f"port {arguments.port} of {arguments.host}"
        raise InputError(f"Cannot listen on {place}: {error}. Give another --port or --host.") from None
    with listener, _computing():
        from fstep.cli.serve import serve

        serve(arguments, saved, listener, key)


def _to_answer(command: str, arguments: Namespace) -> SavedRun | None:
    """Check the arguments of a command that has a model answer, and find its weights if it names a run."""
    _refuse_torchrun(command)
    if not settings.is_url(arguments.model):
        check_name(arguments.model, f"fstep {command}")
    if getattr(arguments, "seed", None) is not None and not arguments.temperature:
        raise InputError("--seed has no effect on greedy answers. Add --temperature 1, or leave it out.")
    return rebased(find(arguments.model, arguments.step, arguments.trust_remote_code), arguments.base)


def _export(arguments: Namespace) -> None:
    _refuse_torchrun("export")
    saved = find(arguments.run, arguments.step, arguments.trust_remote_code)
    work = export.checked(arguments, saved and rebased(saved, arguments.base))
    with _computing():
        work()


def _verify(arguments: Namespace) -> int:
    request = from_file(arguments.config, arguments.overrides)
    if "RANK" in os.environ:
        raise InputError("fstep verify launches its own processes. Run it without torchrun, and give --ranks.")
    from fstep.cli.verify import verify

    return verify(request.located, arguments.steps, arguments.ranks)


def _check_gpu(arguments: Namespace) -> int:
    _refuse_torchrun("check-gpu")
    process.avoid_gpu_fragments()  # as for `fstep train`, and for the peers too
    from fstep.gpu_check.check import check

    return check(arguments)


@contextmanager
def _computing() -> Iterator[None]:
    """Set up the process for work on a model, and explain its failures. Only the first rank writes to stderr."""
    with ExitStack() as stack:
        if not _first_rank():
            stack.enter_context(redirect_stderr(stack.enter_context(Path(os.devnull).open("w"))))
        process.keep_freed_memory()
        process.avoid_gpu_fragments()
        process.import_libraries()
        process.quieten_libraries()
        from fstep.run import memory

        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if memory.exhausted(error):
                raise InputError(f"Out of memory, where no smaller microbatch would help. {memory.ADVICE}") from None
            if re.search("Connection (closed|reset) by peer|remote process exited", str(error)):
                raise _LostRankError from None
            raise


def _first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _refuse_torchrun(command: str) -> None:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError(f"fstep {command} is one process, whatever layout the run had. Run it without torchrun.")


_COMMANDS: dict[str, Callable[[Namespace], int | None]] = {
    "init": _init,
    "preview": _preview,
    "train": _train,
    "plot": _plot,
    "convert": convert.convert,
    "compare": lambda arguments: compare.compare(arguments.runs, arguments.json),
    "eval": _eval,
    "replay": _replay,
    "generate": _generate,
    "chat": _chat,
    "serve": _serve,
    "export": _export,
    "verify": _verify,
    "check-gpu": _check_gpu,
}
