"""Faults that other trainers have had, and that no other test would show."""

import statistics

import pytest

import fstep
from fstep.core.rng import Key
from tests.objectives.rl.test_on_policy import PROMPTS, STOP
from tests.objectives.rl.test_on_policy import gradient as policy_gradient
from tests.runs import assert_same_run, make_config, make_rows, train, write_rows


def test_a_grpo_update_is_divided_by_its_own_tokens_and_not_the_rollouts(student):
    """The ratio is 1, so the loss is minus the mean advantage of the update's tokens. The reward is the length."""
    model, params = fstep.models.load(student)
    options = {"group_size": 4, "max_new_tokens": 8, "stop": STOP, "minibatches": 2, "scale_rewards": False}
    objective = fstep.objectives.grpo(model, [lambda completion_ids: list(map(len, completion_ids))], **options)
    first, second = objective.prepare(params, PROMPTS, Key(0))
    for update in (first, second):
        lengths = [len(example.sequences[0].targets) for example in update]
        groups = [lengths[start : start + 4] for start in range(0, len(lengths), 4)]
        total = sum(length * (length - statistics.mean(group)) for group in groups for length in group)
        assert total > 0
        actual = policy_gradient(model, params, objective, update)
        assert actual.metrics["loss"] == pytest.approx(-total / sum(lengths), rel=1e-4)


def test_a_reference_that_includes_an_adapter_survives_a_resume(tmp_path):
    config, pairs = make_config(tmp_path), write_rows(tmp_path / "pairs.jsonl", make_rows("dpo"))
    train(config, "lora.rank=2", f"output={tmp_path / 'sft'}")
    arguments = config, f"model.name={tmp_path / 'sft'}", "lora={}", "objective.kind=dpo", f"data.path={pairs}"
    train(*arguments, f"output={tmp_path / 'unbroken'}")
    train(*arguments, "--stop-after", 1)
    train(*arguments)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
