"""The examples in docs/agents.md and docs/rl.md."""

import json
import runpy
import tomllib
from collections import Counter

import fstep
from tests.objectives.rl.agents import Script, ask, call, play, varied
from tests.runs import ROOT
from tests.test_docs import blocks


def test_the_documented_tool_and_environment_work(roomy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "agent.py").write_text("\n".join(blocks("docs/agents.md", "python")[:2]))
    with_tool, with_environment, _ = (tomllib.loads(text)["objective"] for text in blocks("docs/agents.md", "toml"))
    _, seen = play(*roomy, Script(call("multiply", a=6, b=7), "42"), tools=with_tool["tools"])
    assert seen["completions"][0][1]["content"] == "42"
    guesses = "".join(call("guess", number=n) for n in range(1, 10))
    prepared, _ = play(*roomy, Script(guesses, "done"), max_new_tokens=2000, **with_environment)
    assert prepared.metrics["reward/Guessing"] == 1


def test_the_documented_loss_has_the_default_ones_gradient(roomy):
    model, params = roomy
    exec(blocks("docs/rl.md", "python")[1], names := {})

    def norm(loss):
        objective = fstep.objectives.grpo(model, [varied], loss=loss, max_new_tokens=3)
        (examples,) = objective.prepare(params, fstep.testing.ragged_examples("prompt", 1), fstep.Key(0))
        state = fstep.init(params, fstep.optim.SGD(0.1))
        return fstep.accumulate(objective).gradient(state, model.microbatches(examples)).norm

    assert abs(norm(names["reinforce"]) / norm("clipped") - 1) < 1e-5


def test_the_calculators_demonstrations_have_the_tokens_of_its_episodes(roomy):
    example, tokenizer = runpy.run_path(str(ROOT / "docs/examples/calculator.py")), roomy[0].tokenizer
    shown = example["demonstration"](row := {"prompt": "Multiply 7 by 12.", "answer": 84, "call": True})
    script = Script(call("calculator", expression="7 * 12"), "It is 84.")
    prepared, seen = play(*roomy, script, [ask(row["prompt"])], tools=[example["calculator"]])
    (trained,), (played,) = fstep.data.load([shown], tokenizer)[0].sequences, prepared.updates[0][0].sequences
    assert (trained.ids[: len(played)].tolist(), trained.targets.tolist()) == (
        played.ids.tolist(),
        played.targets.tolist(),
    )
    assert example["calls"](seen["completions"], ["product", "reading"]) == [1, 1]
    assert example["calls"](seen["completions"], ["product", "reading"], only="reading") == [None, 1]


def test_the_calculators_demonstrations_do_not_show_when_to_call_and_its_held_out_questions_are_new():
    shown, trained, unseen = (
        list(map(json.loads, (ROOT / f"scripts/data/arithmetic{part}.jsonl").read_text().splitlines()))
        for part in ("_sft", "", "_unseen")
    )
    counts = Counter((row["kind"], row["call"]) for row in shown)
    assert counts["product", True] == counts["reading", True] == len(shown) / 6
    assert counts["product", False] == counts["reading", False]
    assert not {row["prompt"] for row in unseen} & {row["prompt"] for row in shown + trained}
