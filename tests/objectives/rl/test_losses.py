import pytest

import fstep
from fstep import InputError, Key, objectives, testing
from tests.objectives.rl.agents import varied
from tests.runs import history, on_policy, train

PROMPTS = testing.ragged_examples("prompt", 3)


def plain(logprobs, advantages, entropy):
    return -advantages * logprobs - 0.1 * entropy


@pytest.mark.parametrize(("method", "loss"), [("grpo", "gspo"), ("grpo", plain), ("ppo", "cispo"), ("ppo", "gspo")])
def test_each_loss_passes_the_kit(method, loss):
    model, params = testing.tiny_model(head="value" if method == "ppo" else "lm")
    options = {"group_size": 2} if method == "grpo" else {"beta": 0}
    objective = getattr(objectives, method)(model, [varied], loss=loss, max_new_tokens=4, epochs=2, **options)
    for assertion in (testing.assert_split_invariant, testing.assert_empty_safe):
        assertion(objective, params, PROMPTS, model.batch)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda logprobs: logprobs.mean(), r"the shape \(\) for 3 tokens"),
        (lambda advantages: advantages, "no gradient"),
    ],
)
def test_an_own_loss_must_give_each_token_a_loss_with_a_gradient(loss, message):
    model, params = testing.tiny_model()
    objective = objectives.grpo(model, [varied], loss=loss, max_new_tokens=3)
    (examples,) = objective.prepare(params, PROMPTS[:1], Key(0))
    with pytest.raises(InputError, match=message):
        fstep.accumulate(objective)(fstep.init(params, fstep.optim.SGD(lr=0.1)), model.microbatches(examples))


def test_groups_with_equal_rewards_can_be_left_out_of_the_count():
    model, params = testing.tiny_model()

    def gradient(drop):
        def reward(completions):
            return [1, 1, 0, 1, None, 1]

        objective = objectives.grpo(model, [reward], group_size=2, max_new_tokens=3, drop_equal_groups=drop)
        prepared = objective.prepare(params, PROMPTS, Key(0))
        assert prepared.metrics.get("dropped_groups", 0) == pytest.approx(2 / 3 * drop)
        state = fstep.init(params, fstep.optim.SGD(lr=0.1))
        return fstep.accumulate(objective).gradient(state, model.microbatches(prepared.updates[0], 10))

    assert gradient(True).norm == pytest.approx(3 * gradient(False).norm, rel=1e-4)


def test_a_step_whose_groups_are_all_left_out_changes_nothing(groups, tmp_path):
    same = 'objective.rewards=[{"source": "regex", "options": {"pattern": ""}}]'
    arguments = *on_policy(tmp_path, "grpo"), same, "objective.drop_equal_groups=true", "eval=null"
    train(*arguments)
    groups(2).train(*arguments, f"output={tmp_path / 'two'}")
    for run in ("run", "two"):
        assert [(row["dropped_groups"], "skipped" in row) for row in history(tmp_path / run)] == [(1, True)] * 2
