"""The recipes in docs/rl-recipes.md."""

import json
import tomllib

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fstep
from fstep import Key
from tests.families import assert_same_tensors, gradients, plain_model, save_model
from tests.objectives.rl.agents import Script, plain_logprobs, play
from tests.runs import assert_same_run, history, train, write_rows
from tests.test_docs import blocks

PAGE = "docs/rl-recipes.md"
FILES = {code.split()[1]: code for code in blocks(PAGE, "python") if code.startswith("# ")}
ROWS = [{"prompt": f"Say {n}.", "answer": 9 if n % 2 else 1, "topic": "hard" if n % 2 else "easy"} for n in range(12)]


@pytest.fixture(scope="module")
@torch.no_grad()
def guesser(tmp_path_factory):
    """A model that says "1" or "2" a few times, and stops."""
    folder = save_model(tmp_path_factory.mktemp("guesser"), initializer_range=0.05, tie_word_embeddings=False)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    model.get_input_embeddings().weight[:, 0] = 4  # this feature then acts as the head's bias
    bias = model.get_output_embeddings().weight[:, 0].fill_(-3)
    bias[[*tokenizer.convert_tokens_to_ids(["1", "2"]), tokenizer.eos_token_id]] = torch.tensor([0, -0.2, 0])
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def arguments(guesser, tmp_path, monkeypatch):
    """A function from a word in a recipe's config to the arguments of a short run of it."""
    monkeypatch.chdir(tmp_path)
    for name, code in FILES.items():
        (tmp_path / name).write_text(code)

    def of(word):
        (recipe,) = (tomllib.loads(code) for code in blocks(PAGE, "toml") if word in code)
        data = {"path": write_rows(tmp_path / "rows.jsonl", ROWS), "shuffle": False, **recipe.get("data", {})}
        rest = {"output": "run", "model": {"name": guesser}, "train": {"batch_size": 4, "steps": 4}, "data": data}
        (tmp_path / "config.json").write_text(json.dumps(recipe | rest))
        return ("config.json",)

    return of


@pytest.mark.filterwarnings("ignore:The reward overlong")
def test_dapo_replaces_the_prompts_that_are_never_solved(arguments, tmp_path):
    train(*arguments("overlong"), "train.steps=2")
    assert all(row["refilled_prompts"] >= 3 and row["grad_norm"] for row in history(tmp_path / "run"))


def test_the_simulated_user_pays_each_turn_and_a_turn_is_credited_from_there_on(arguments, roomy, tmp_path):
    train(*arguments("quiz.py"), "train.steps=1")
    assert history(tmp_path / "run")[0]["turns"] == 3
    exec(FILES["quiz.py"], names := {})
    everything = " ".join(map(str, range(20)))
    updates, _ = play(*roomy, Script(everything, "no", everything), environment=names["Pupil"], max_new_tokens=900)
    assert updates.episodes[0].turn_rewards == [1, 0, 1]
    assert names["from_each_turn_on"]([[1, 0, 1], [0, 1]]) == [[0.5, 0, 0.5], [-0.5, 0]]


def test_the_curriculum_leaves_the_hopeless_topic_and_resumes_exactly(arguments, tmp_path):
    given = *arguments("curriculum.py"), "train.steps=5"
    train(*given, "output=unbroken")
    train(*given, "--stop-after", 2)
    train(*given)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    samples = list(map(json.loads, (tmp_path / "run/samples.jsonl").read_text().splitlines()))
    topics = {row["prompt"]: row["topic"] for row in ROWS}
    played = [{topics[sample["prompt"]] for sample in samples if sample["step"] == step} for step in (1, 5)]
    assert played == [{"easy", "hard"}, {"easy"}]
    hard = len({(sample["step"], sample["prompt"]) for sample in samples if topics[sample["prompt"]] == "hard"})
    assert fstep.load(tmp_path / "run/checkpoints/step-000005").extra["hard"] == pytest.approx(0.5 * 0.9 ** (8 * hard))


def test_rejection_sampling_is_sft_on_the_right_answers(arguments, guesser, tmp_path):
    train(*arguments("rejection.py"), "train.steps=3")
    assert 0 < max(row["reward"] for row in history(tmp_path / "run")) <= 0.5
    exec(FILES["rejection.py"], names := {})
    (model, params), peer = fstep.models.load(guesser), plain_model(guesser)
    objective = names["rejection_sampling"](model, max_new_tokens=8)
    (examples,) = objective.prepare(params, list(fstep.data.load(ROWS[:4], model.tokenizer, kinds=("prompt",))), Key(0))
    assert {model.tokenizer.decode(s.ids[s.targets][:-1]) for e in examples for s in e.sequences} == {"1"}
    (-torch.cat([plain_logprobs(peer, example) for example in examples]).mean()).backward()
    state = fstep.init(params, fstep.optim.SGD(lr=0.1))
    assert_same_tensors(
        fstep.accumulate(objective).gradient(state, model.microbatches(examples)).grads, gradients(peer)
    )


def test_the_pieces_run_in_a_loop_of_ones_own():
    exec(blocks(PAGE, "python")[-1], names := {})
    assert names["state"].step == 1
