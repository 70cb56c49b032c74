"""`fstep.train` against the command."""

import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fstep
from fstep.parallel import Mesh
from fstep.run.callbacks import Stopper
from fstep.run.preflight import preflight
from fstep.run.request import from_tree
from fstep.run.run import Run
from tests.runs import (
    assert_same_run,
    call,
    history,
    make_config,
    make_rows,
    on_policy,
    settings,
    stop_at,
    train,
    write_rows,
)
from tests.runs import fstep as command
from tests.saves import kept

ROWS, HELD_OUT = make_rows(), make_rows(count=3, seed=1)
EVERY_STEP = {"eval": {"every": 1}, "lora": {"dropout": 0.1}, "train": {"batch_size": 4, "epochs": 2}}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A run of the command, and its config without the paths of its data."""
    folder = tmp_path_factory.mktemp("api")
    file, held_out = make_config(folder), write_rows(folder / "held_out.jsonl", HELD_OUT)
    train(file, f"eval.path={held_out}", "eval.every=1", "lora.dropout=0.1", "train.epochs=2")

    def config(output):
        return settings(file, output, data={}, **EVERY_STEP)

    return SimpleNamespace(config=config, file=file, folder=folder, unbroken=folder / "run")


def test_rows_in_memory_stopped_by_a_callback_and_trained_again_end_as_the_command_does(made, tmp_path):
    given = {"data": ROWS, "eval_data": HELD_OUT}
    stopped = call(made.config(tmp_path), **given, callbacks=[stop_at(2)])
    assert (stopped.finished, stopped.state.step, stopped.metrics["step"], stopped.output) == (False, 2, 2, tmp_path)
    assert (kept(tmp_path), (tmp_path / "export").exists()) == (["2"], False)

    ended = call(made.config(tmp_path), **given)
    assert_same_run(tmp_path, made.unbroken)
    expected = fstep.load(made.unbroken / "checkpoints/step-000006")
    torch.testing.assert_close(dict(ended.state.params), dict(expected.params), rtol=0, atol=0)

    again = call(made.config(tmp_path), **given, callbacks=[lambda info: 1 / 0])
    torch.testing.assert_close(dict(again.state.params), dict(expected.params), rtol=0, atol=0)
    assert (ended.finished, again.finished) == (True, True)
    assert ended.metrics == again.metrics == history(tmp_path, without=())[-1]


def as_datasets(_):
    import datasets

    return {"data": datasets.Dataset.from_list(ROWS), "eval_data": datasets.Dataset.from_list(HELD_OUT)}


@pytest.mark.parametrize(
    "given",
    [
        lambda folder: {"data": folder / "rows.jsonl", "eval_data": [str(folder / "held_out.jsonl")]},
        lambda folder: {"data": fstep.data.DataConfig(path=f"{folder}/rows.jsonl"), "eval_data": iter(HELD_OUT)},
        lambda folder: {"data": (row for row in ROWS), "eval_data": tuple(HELD_OUT)},
        as_datasets,
    ],
    ids=["paths", "DataConfig", "generator", "datasets"],
)
def test_data_is_whatever_the_loader_takes(given, made, tmp_path):
    call(made.config(tmp_path), **given(made.folder))
    assert_same_run(tmp_path, made.unbroken)


def test_a_resume_with_other_rows_is_refused(made, tmp_path):
    call(made.config(tmp_path), data=ROWS, eval_data=HELD_OUT, callbacks=[stop_at(1)])
    for rows in (ROWS[::-1], [*ROWS[:-1], ROWS[-1] | {"completion": " no no"}]):
        with pytest.raises(fstep.InputError, match="the examples have changed"):
            call(made.config(tmp_path), data=rows, eval_data=HELD_OUT)
    assert (kept(tmp_path), len(history(tmp_path))) == (["1"], 1)


def test_the_commands_use_a_run_that_a_program_made(made, tmp_path, capsys):
    run = call(made.config(tmp_path / "run"), data=ROWS, eval_data=HELD_OUT, callbacks=[stop_at(2)]).output
    assert command("export", run, tmp_path / "early") == 0
    assert command("generate", run, "what is one?", "--max-new-tokens", 2) == 0
    capsys.readouterr()
    assert command("eval", run) == 2
    assert "got it from Python" in capsys.readouterr().err
    assert command("eval", run, f"eval.path={made.folder}/held_out.jsonl") == 0
    assert json.loads(capsys.readouterr().out)["eval/loss"] == pytest.approx(history(run)[-1]["eval/loss"], rel=1e-6)


def test_a_config_file_is_read_as_the_command_reads_it(made, tmp_path):
    file = tmp_path / "config.json"
    file.write_text(json.dumps(made.config(tmp_path / "run")))
    assert_same_run(call(file, data=ROWS, eval_data=HELD_OUT).output, made.unbroken)


def test_two_runs_at_once_off_the_main_thread_end_as_the_command_does(made, tmp_path):
    def run(name):
        return fstep.train(made.config(tmp_path / name), data=ROWS, eval_data=HELD_OUT).output

    with ThreadPoolExecutor(2) as threads:
        for output in threads.map(run, "ab"):
            assert_same_run(output, made.unbroken)


def test_a_call_leaves_the_process_and_its_arguments_as_they_were(made, tmp_path):
    def process():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        return handlers, torch.get_rng_state().tolist(), torch.are_deterministic_algorithms_enabled(), Path.cwd()

    config, rows, before = made.config(tmp_path) | {"execution": {"deterministic": True}}, make_rows(), process()
    call(config, data=rows, eval_data=HELD_OUT, callbacks=[stop_at(1)])
    assert (config, rows) == (made.config(tmp_path) | {"execution": {"deterministic": True}}, ROWS)
    assert process() == before


def halved(model, scale=1.0):
    return lambda params, batch: fstep.Sum(-scale * model(params, batch).logprobs().sum(), len(batch.examples))


def test_an_objective_is_what_a_file_would_name(made, tmp_path):
    train(made.file, f"output={tmp_path / 'named'}", f"objective.kind={__file__}:halved", "objective.options.scale=0.5")
    config = settings(made.file, tmp_path / "given", objective={"options": {"scale": 0.5}})
    call(config, objective=halved, callbacks=[stop_at(1)])
    with pytest.raises(fstep.InputError, match=r"objective\.kind"):
        call(config, objective=fstep.objectives.sft)
    assert_same_run(call(config, objective=halved).output, tmp_path / "named")


def test_a_reward_may_be_a_function_and_async_inside_a_running_event_loop(tmp_path):
    async def low(prompts, completions, completion_ids, **columns):
        await asyncio.sleep(0)
        return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]

    async def as_in_a_notebook():
        return call(config)

    train(*on_policy(tmp_path, "grpo"))
    config = json.loads((tmp_path / "run/run.json").read_text())["config"] | {"output": tmp_path / "given"}
    config["objective"]["rewards"][0] = low
    assert_same_run(asyncio.run(as_in_a_notebook()).output, tmp_path / "run")


def test_a_callback_that_raises_stops_the_run_after_a_save_with_its_own_traceback(made, tmp_path):
    def faulty(info):
        if info.step == 2:
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as raised:
        call(made.config(tmp_path), data=ROWS, eval_data=HELD_OUT, callbacks=[faulty])
    assert raised.traceback[-1].name == "faulty"
    assert (kept(tmp_path), len(history(tmp_path))) == (["2"], 2)
    assert_same_run(call(made.config(tmp_path), data=ROWS, eval_data=HELD_OUT).output, made.unbroken)


def test_a_callback_sees_the_step_and_may_save_and_add_metrics(made, tmp_path):
    seen = []

    def watch(info):
        seen.append(info.metrics)
        batch = info.model.batch(fstep.data.load(HELD_OUT, info.model.tokenizer))
        loss = -info.model(info.state.params, batch).logprobs().mean()
        return fstep.Control(save=info.step == 2, stop=info.step == 3, metrics={"own": loss})

    call(made.config(tmp_path), data=ROWS, eval_data=HELD_OUT, callbacks=[watch])
    rows = history(tmp_path, without=())
    assert [row.pop("own") for row in rows] == pytest.approx([row["eval/loss"] for row in rows], rel=1e-5)
    assert (rows, kept(tmp_path)) == (seen, ["2", "3"])
    assert [row["loss"] for row in rows] == [row["loss"] for row in history(made.unbroken)[:3]]


def test_an_interrupt_waits_for_a_save(made, tmp_path):
    def interrupted(model):
        sound = fstep.objectives.sft(model)

        def loss_fn(params, batch, context):
            if context.step == 1:
                signal.raise_signal(signal.SIGINT)
            return sound(params, batch, context)

        return loss_fn

    with pytest.raises(KeyboardInterrupt):
        call(settings(made.file, tmp_path), objective=interrupted)
    assert (kept(tmp_path), len(history(tmp_path))) == (["2"], 2)
    assert call(settings(made.file, tmp_path), objective=interrupted).finished


def test_a_run_that_diverges_raises(made, tmp_path):
    config = settings(made.file, tmp_path, objective={"options": {"scale": 1e39}}, train={"max_non_finite": 1})
    with pytest.raises(fstep.InputError, match="not finite"):
        call(config, objective=halved)


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({"optimizer": {"lr": "fast"}}, {}, r"optimizer\.lr"),
        ({"optimiser": {}}, {}, "optimizer"),
        ({"seed": {1}}, {}, "seed"),
        ({"data": {}}, {}, "path"),
        ({}, {"data": []}, "no rows"),
        ({}, {"data": 3}, "int"),
        ({}, {"data": [{"question": "a"}]}, "question"),
        ({}, {"data": ROWS[0]}, "sequence of rows"),
        ({}, {"objective": "dpo"}, "must be a function"),
        ({}, {"objective": lambda: None}, "model"),
        ({}, {"callbacks": print}, r"\[callback\]"),
        ({}, {"callbacks": [lambda: None]}, r"function\(info\)"),
        ({}, {"model": "gpt2"}, r"model\.name"),
        ({}, {"tokenizer": "gpt2"}, "AutoTokenizer"),
    ],
)
def test_bad_input_is_raised_before_a_folder_is_made(changes, arguments, message, made, tmp_path):
    with pytest.raises(fstep.InputError, match=message):
        call(settings(made.file, tmp_path / "run", **changes), **arguments)
    assert not (tmp_path / "run").exists()


def test_a_run_by_itself_prints_nothing_and_handles_no_signal(made, tmp_path, capfd):
    request, mesh = from_tree(settings(made.file, str(tmp_path))), Mesh()
    handler, stopper = signal.getsignal(signal.SIGINT), Stopper(request.config.train, mesh)
    with preflight(request, mesh) as ready:
        run = Run(ready)
        run.begin()
        assert [signal.getsignal(signal.SIGINT) for _ in run.steps(stopper)] == [handler] * 3
        assert run.finish(stopper)
    assert capfd.readouterr() == ("", "")
