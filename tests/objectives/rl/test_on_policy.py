import json
import math

import pytest
import torch
import trl
from datasets import Dataset

import fstep
from fstep import Key, objectives, testing
from fstep.objectives.rl import checks
from tests.cases import in_turn
from tests.families import assert_same_tensors, gradients, plain_model, save_model
from tests.objectives.variants import moved
from tests.runs import ON_POLICY, assert_same_run, history, make_config, make_rows, on_policy, train, write_rows
from tests.runs import fstep as command
from tests.tokenizer import small_tokenizer

ROWS = [{"prompt": row["prompt"], "answer": index} for index, row in enumerate(make_rows(count=3))]
PROMPTS = list(fstep.data.load(ROWS, small_tokenizer(), kinds=("prompt",)))
STOP = small_tokenizer().convert_ids_to_tokens(list(range(3, 60)))  # for ragged lengths


def by_ids(completion_ids, answer, **_):
    return [(sum(ids) % 7 + shift) / 3 for ids, shift in zip(completion_ids, answer, strict=True)]


def gradient(model, params, objective, examples):
    state = fstep.init(params, fstep.optim.SGD(lr=0.1))
    return fstep.accumulate(objective).gradient(state, model.microbatches(examples, 30))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("normalization", "loss_type"), [("token", "dapo"), ("sequence", "grpo"), ("constant", "dr_grpo")]
)
@pytest.mark.parametrize("epochs", [1, 2])
def test_grpo_matches_trl_on_a_fixed_rollout(normalization, loss_type, epochs, student, tmp_path):
    """TRL is handed our tokens in place of its own samples, and takes its rewards, advantages and loss from there."""
    model, start = fstep.models.load(student)
    sampling = moved(start, 1, 0.02)
    now = sampling if epochs == 1 else moved(sampling, 2, 0.02)
    shared = {"beta": 0.2, "temperature": 0.8}
    options = {"group_size": 4, "max_new_tokens": 6, "stop": STOP, "clip_high": 0.28, "epochs": epochs}
    objective = objectives.grpo(model, [by_ids], start, normalization=normalization, **shared, **options)
    examples = next(iter(objective.prepare(sampling, PROMPTS, Key(0))))
    ours = gradient(model, now, objective, examples)
    assert (ours.metrics["clip_fraction"] > 0) == (epochs > 1)

    options = {"num_generations": 4, "max_completion_length": 6, "epsilon_high": 0.28, "num_iterations": epochs}
    machine = {"bf16": False, "use_cpu": True, "gradient_checkpointing": False, "report_to": []}
    config = trl.GRPOConfig(
        str(tmp_path), per_device_train_batch_size=12, loss_type=loss_type, **shared, **options, **machine
    )
    trainer = trl.GRPOTrainer(student, by_ids, config, Dataset.from_list(ROWS), processing_class=small_tokenizer())
    completions = [s.ids[s.targets].tolist() for (s,) in (example.sequences for example in examples)]
    generate = trainer._generate_single_turn
    trainer._generate_single_turn = lambda *args, **kwargs: (completions, *generate(*args, **kwargs)[1:])
    trainer.model.load_state_dict(sampling)
    trainer.model.train()
    batch = trainer._generate_and_score_completions([dict(row) for row in ROWS for _ in range(4)])
    trainer.model.load_state_dict(now)
    trainer.current_gradient_accumulation_steps = 1
    (loss := trainer.compute_loss(trainer.model, batch)).backward()
    assert ours.metrics["loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    assert_same_tensors(ours.grads, gradients(trainer.model))


def test_ppo_matches_a_plain_loop(student):
    model, start = fstep.models.load(student, head="value")
    sampling = moved(start, 1, 0.02)
    now = moved(sampling, 2, 0.03)
    options = {"max_new_tokens": 8, "stop": STOP, "temperature": 0.8, "beta": 0.3, "gamma": 0.9, "value_weight": 0.5}
    objective = objectives.ppo(model, [by_ids], start, value_clip=0.1, **options)
    (examples,) = objective.prepare(sampling, PROMPTS, Key(0))

    def load(params):
        peer = plain_model(student)
        peer.value_head = torch.nn.Linear(32, 1)
        peer.load_state_dict(params)
        return peer

    def run(peer, sequence):
        hidden = peer.model(torch.tensor(sequence.ids)[None]).last_hidden_state[0, sequence.targets - 1]
        tokens = torch.tensor(sequence.ids[sequence.targets])
        return torch.distributions.Categorical(logits=peer.lm_head(hidden) / 0.8).log_prob(tokens), peer.value_head(
            hidden
        )[:, 0]

    policy, rows = load(now), []
    for example, row in zip(examples, ROWS, strict=True):
        (sequence,) = example.sequences
        with torch.no_grad():
            (old, values), (anchor, _) = run(load(sampling), sequence), run(load(start), sequence)
        rewards = -0.3 * (old - anchor)
        rewards[-1] += by_ids([sequence.ids[sequence.targets].tolist()], [row["answer"]])[0]
        deltas = [rewards[t] + 0.9 * (values[t + 1] if t + 1 < len(old) else 0) - values[t] for t in range(len(old))]
        gae = torch.tensor([sum((0.9 * 0.95) ** k * d for k, d in enumerate(deltas[t:])) for t in range(len(old))])
        rows.append((old, values, gae, *run(policy, sequence)))
    old, before, gae, new, values = map(torch.cat, zip(*rows, strict=True))
    ratio, white, returns = (new - old).exp(), (gae - gae.mean()) / gae.std(correction=0), gae + before
    surrogate = torch.minimum(ratio * white, ratio.clamp(0.8, 1.2) * white).mean()
    near = torch.clamp(values, before - 0.1, before + 0.1)
    (loss := -surrogate + 0.5 * 0.5 * torch.maximum((values - returns) ** 2, (near - returns) ** 2).mean()).backward()

    ours = gradient(model, now, objective, examples)
    assert ours.metrics["clip_fraction"] > 0
    assert ours.metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_same_tensors(ours.grads, gradients(policy))


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_the_updates_pass_the_kit_and_the_ratio_starts_at_1_in_any_chunking(method, student):
    model, start = fstep.models.load(student, head="value" if method == "ppo" else "lm", microbatch_tokens=20)
    options = {"max_new_tokens": 6, "stop": STOP, "beta": 0.1, "epochs": 2, "clip_low": 1e-4}
    objective = getattr(objectives, method)(model, [by_ids], start, **options)
    state = fstep.init(start, fstep.optim.SGD(lr=0.0))
    updates = [[model.batch(examples)] for examples in objective.prepare(start, PROMPTS, Key(0))]
    state, metrics = fstep.accumulate(objective).several(state, updates)
    assert (state.step, state.updates, metrics["clip_fraction"]) == (1, 2, 0)
    objective = getattr(objectives, method)(model, [by_ids], start, **options | {"clip_low": 0.2})
    for assertion in (testing.assert_pure, testing.assert_split_invariant, testing.assert_empty_safe):
        assertion(objective, start, PROMPTS, model.batch)


def test_advantages_follow_their_formulas():
    advantages = objectives.group_advantages
    assert advantages([1, 0, None, 5], "leave_one_out", scale_rewards=False) == pytest.approx(
        [1 - 2.5, 0 - 3, 0, 5 - 0.5]
    )
    assert advantages([0.1] * 3) == advantages([None, 2, None]) == [0, 0, 0]


def test_equal_rewards_give_no_gradient_and_cut_off_completions_can_be_masked(student):
    model, params = fstep.models.load(student)
    options = {"max_new_tokens": 3, "stop": STOP, "minibatches": 2, "mask_cut_off": True}
    objective = objectives.grpo(model, [lambda completions: [0.1] * len(completions)], **options)
    first, second = objective.prepare(params, PROMPTS, Key(0))
    assert (len(first), len(second)) == (16, 8)
    sequences = [example.sequences[0] for example in first]
    assert {(bool(len(s.targets)), bool(2 <= s.ids[-1] < 60)) for s in sequences} == {(True, True), (False, False)}
    actual = gradient(model, params, objective, first)
    assert (actual.norm, actual.metrics["loss"], actual.skipped) == (0, 0, None)


def test_the_built_in_rewards():
    said = [" 1,200 ", [{"role": "assistant", "content": "So 5-3 is -2.50."}], "none"]
    assert checks.exact_match(said, ["1,200", "x", None]) == [1, 0, None]
    assert checks.final_number(said, ["3 + 4\n#### 1200", -2.5, 7]) == [1, 1, 0]
    assert checks.regex(said, r"^So\b") == [0, 1, 0]
    assert checks.length([[1] * 4, [1] * 5, [1]], target=4) == [1, 0.75, 0.25]


@pytest.mark.parametrize(("method", "adapter"), in_turn(ON_POLICY, [(), ("lora.rank=2",)]))
def test_a_resume_is_bit_for_bit_and_the_counts_are_the_rollouts(method, adapter, tmp_path):
    arguments = *on_policy(tmp_path, method), *adapter
    train(*arguments, f"output={tmp_path / 'unbroken'}")
    train(*arguments, "--stop-after", 1)
    train(*arguments)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    rows = history(tmp_path / "run")
    for row in rows:
        assert row["target_tokens"] == pytest.approx(
            row["completion_length"] * row["examples"] * (3 if method == "grpo" else 1)
        )
        assert math.isfinite(row["loss"])
    if method != "distill":
        assert rows[-1]["eval/reward"] == pytest.approx(
            rows[-1]["eval/reward/low"] + 0.5 * rows[-1]["eval/reward/length"]
        )
        assert (tmp_path / "run/samples.jsonl").read_bytes() == (tmp_path / "unbroken/samples.jsonl").read_bytes()
        assert {"reward_std", "kl", "entropy", "clip_fraction"} < rows[0].keys()


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_reward_rises_on_a_toy_task(method, tmp_path):
    keys = ["objective.rewards=[" + str(tmp_path / "rewards.py") + ":low]", "objective.beta=0", "objective.stop=[]"]
    train(
        *on_policy(tmp_path, method), *keys, "train.steps=40", "optimizer.lr=0.01", "train.batch_size=10", "eval=null"
    )
    rewards = [row["reward"] for row in history(tmp_path / "run")]
    assert sum(rewards[:2]) / 2 < 0.5 < 0.8 < sum(rewards[-4:]) / 4


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("[1 / (a - 5) for a in answer]", "raised ZeroDivisionError('division by zero'), on {rows}:6"),
        ("[float('nan') if a == 6 else 0 for a in answer]", "returned nan, not a finite number or None, on {rows}:7"),
        (
            "[0 for a in answer if a != 5]",
            "returned 9 values for 12 completions, on the window that begins with {rows}:5",
        ),
    ],
)
def test_a_faulty_reward_stops_the_run_by_name_and_row_and_it_resumes_once_mended(result, message, tmp_path, capsys):
    rows = [row | {"answer": index} for index, row in enumerate(make_rows())]
    config, file = make_config(tmp_path, kind="grpo", rows=rows), tmp_path / "mine.py"
    arguments = config, f"objective.rewards=[{file}:mine]", "objective.max_new_tokens=3", "objective.group_size=3"
    file.write_text(f"def mine(prompts, completions, answer, **kwargs):\n    return {result}\n")
    assert command("train", *arguments, "data.shuffle=false") == 2
    assert "The reward mine " + message.format(rows=tmp_path / "rows.jsonl") in capsys.readouterr().err
    file.write_text("async def mine(prompts, completions, **kwargs):\n    return [None] * len(prompts)\n")
    train(*arguments, "data.shuffle=false")
    assert "resumed from step 1" in capsys.readouterr().err
    assert [row["reward"] is None for row in history(tmp_path / "run")] == [False, True, True]


@pytest.mark.parametrize("adapter", [(), ("lora.rank=2",)])
def test_a_reward_model_that_fstep_exported_scores_the_completions(adapter, tmp_path):
    config, judge = make_config(tmp_path), tmp_path / "judge"
    pairs = write_rows(tmp_path / "pairs.jsonl", make_rows("reward"))
    train(config, "objective.kind=reward", f"data.path={pairs}", f"output={judge}", *adapter)
    train(config, "objective.kind=ppo", f"objective.rewards=[{judge}]", "objective.max_new_tokens=3", "train.steps=1")
    model, params = fstep.models.load(judge, head="reward")
    for sample in map(json.loads, (tmp_path / "run/samples.jsonl").read_text().splitlines()):
        text = model.tokenizer.decode(model.tokenizer.encode(sample["completion"]), skip_special_tokens=True)
        (example,) = fstep.data.load([{"prompt": sample["prompt"], "completion": text}], model.tokenizer)
        assert sample["reward/judge"] == pytest.approx(model(params, model.batch([example])).scores().item(), abs=1e-4)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("objective.rewards=[exact_match]", "exact_match cannot be called (missing a required argument: 'answer')"),
        ('objective.rewards=[{source = "regex", options = {pattern = "("}}]', "regex cannot be used: pattern is no"),
        ('objective.rewards=[{source = "length", options = {target = 0}}]', "length cannot be used: target is a"),
        ('objective.rewards=[{source = "overlong", options = {limit = 2, buffer = 3}}]', "overlong cannot be used"),
        ("objective.rewards=[model]", "model is not a reward model"),
        ("objective.max_new_tokens=511", "leaves no room for prompts"),
        ("objective.minibatches=5", "above train.batch_size"),
    ],
)
def test_bad_settings_are_refused(key, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert command("train", *on_policy(tmp_path, "grpo"), key) == 2
    assert message in capsys.readouterr().err


def test_prompts_are_cut_and_counted_to_leave_room(tmp_path, capsys):
    arguments = on_policy(tmp_path, "grpo")
    save_model(tmp_path / "model", max_position_embeddings=10)
    train(*arguments, "train.steps=1")
    assert ", 0 cut" not in capsys.readouterr().err
    assert history(tmp_path / "run")[0]["input_tokens"] <= 12 * 10
