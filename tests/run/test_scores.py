"""`eval.scores`."""

import json
import math
import statistics

import pytest

from fstep import InputError
from fstep.run import public
from tests.cases import full
from tests.families import plain_model, save_model
from tests.runs import assert_same_run, call, fstep, history, read_config, train, write_rows
from tests.serving.served import greedy
from tests.tokenizer import small_tokenizer

TOKENIZER = small_tokenizer()
WORDS = ["one", "two", "three", "four", "five", "yes", "no"]
SCORES = """
def common(completions, answer):
    return [len(set(said[0]["content"]) & set(wanted)) + len(wanted) for said, wanted in zip(completions, answer)]
"""


def chat(word):
    return {"messages": [{"role": "user", "content": f"say {word}"}, {"role": "assistant", "content": word}]}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "mine.py").write_text(SCORES)
    rows = write_rows(tmp_path / "rows.jsonl", list(map(chat, WORDS)))
    scores = [f"{tmp_path}/mine.py:common", "exact_match"]
    config = {
        "output": str(tmp_path / "run"),
        "model": {"name": save_model(tmp_path / "model")},
        "data": {"path": rows},
        "optimizer": {"lr": 0.01, "schedule": "constant"},
        "train": {"batch_size": 7, "steps": 12},
        "eval": {"path": rows, "scores": scores, "max_new_tokens": 4},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path / "config.json"


def by_generate(folder):
    peer, common, exact = plain_model(folder), [], []
    for word in WORDS:
        prompt = TOKENIZER.apply_chat_template(chat(word)["messages"][:1], add_generation_prompt=True)["input_ids"]
        text = TOKENIZER.decode(greedy(peer, prompt, 4), skip_special_tokens=True)
        common.append(len(set(text) & set(word)) + len(word))
        exact.append(text.strip() == word)
    return {
        "eval/score/common": statistics.fmean(common),
        "eval/stderr/common": statistics.stdev(common) / math.sqrt(7),
        "eval/score/exact_match": statistics.fmean(exact),
    }


@pytest.mark.parametrize("ranks", [1, full(2)])
def test_scores_and_their_baseline_equal_those_of_plain_generate(ranks, config, tmp_path, groups, capsys):
    (groups(2).train if ranks > 1 else train)(config, f"execution.microbatch_tokens={20 * ranks}")
    first, *_, last = history(tmp_path / "run")
    for row, folder in (first, "model"), (last, "run/export"):
        assert {key: row[key] for key in by_generate(tmp_path / folder)} == pytest.approx(
            by_generate(tmp_path / folder)
        )
    assert (first["step"], first["eval/answers_cut_off"]) == (0, 1)
    assert last["eval/score/exact_match"] > first["eval/score/exact_match"]
    capsys.readouterr()
    assert fstep("eval", tmp_path / "run", "--step", 0) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(first)


def test_a_score_chooses_the_best_checkpoint_stops_a_run_and_changes_no_bit(config, tmp_path):
    keys = "eval.every=1", "eval.patience=2", "checkpoint.highest=eval/score/exact_match"
    train(config, *keys, f"output={tmp_path / 'unbroken'}")
    train(config, *keys, "--stop-after", 1)
    train(config, *keys)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    scores = [row["eval/score/exact_match"] for row in history(tmp_path / "run")[1:]]
    assert len(scores) == scores.index(max(scores)) + 3 < 12
    train(config, "eval=null", f"output={tmp_path / 'plain'}", "--stop-after", 3)
    assert [row["loss"] for row in history(tmp_path / "plain")] == [r["loss"] for r in history(tmp_path / "run")[1:4]]


ROWS = {
    "sft": [{"prompt": f"{word}?", "completion": f" {word}!", "topic": word} for word in WORDS],
    "dpo": [{"prompt": f"{word}?", "chosen": f" {word}!", "rejected": " no", "topic": word} for word in WORDS],
    "kto": [{"prompt": f"{word}?", "completion": f" {word}!", "label": word < "t", "topic": word} for word in WORDS],
    "grpo": [{"prompt": f"{word}?", "answer": f" {word}!", "topic": word} for word in WORDS],
}


@pytest.mark.parametrize("kind", ROWS)
def test_a_function_gets_the_held_out_rows_own_answers_and_fields(kind, tmp_path):
    seen = []

    def look(prompts, completions, answer, topic, step):
        seen.append((step, list(zip(prompts, answer, topic, strict=True))))
        return [len(text) for text in completions]

    objective = {"kind": kind} | ({"rewards": ["exact_match"], "max_new_tokens": 2} if kind == "grpo" else {})
    config = {
        "output": str(tmp_path / "run"),
        "model": {"name": save_model(tmp_path / "model")},
        "objective": objective,
    }
    config |= {"eval": {"fraction": 0.6, "scores": [look], "max_new_tokens": 2}, "train": {"steps": 1}}
    call(config, data=iter(ROWS[kind]))
    (first_step, rows), (last_step, _) = seen
    assert (first_step, last_step, len(rows)) == (0, 1, 4)
    assert rows == [(f"{word}?", None if kind == "kto" and word > "t" else f" {word}!", word) for *_, word in rows]


def test_each_set_has_its_own_scores_and_trackers_get_no_name_of_the_users(config, tmp_path):
    sets = [write_rows(tmp_path / f"{name}.jsonl", [chat(name)]) for name in ("yes", "three")]
    train(config, f"eval.path={json.dumps(sets)}", "train.steps=1", "eval.at_start=false")
    (row,) = history(tmp_path / "run")
    assert row["eval/score/common"] == (row["eval/yes/score/common"] + row["eval/three/score/common"]) / 2
    names = public.metric_names(row, read_config(config, [f"eval.path={json.dumps(sets)}"]))
    assert not [name for name in names if "common" in name or "three" in name]
    assert len(set(names)) == len(row)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (['eval.scores=["exact_mach"]'], "exact_match"),
        (['eval.scores=["regex"]'], "eval.scores: regex cannot be called"),
        (['eval.scores=[{source = "length", options = {target = "9"}}]'], "eval.scores: length cannot be used"),
        (['eval.scores=[{source = "exact_match", weight = 2}]'], "has no weight"),
        (["checkpoint.highest=eval/score/other"], "not one of eval.scores"),
        (["objective.kind=reward"], "writes no text"),
    ],
)
def test_a_score_that_cannot_work_is_refused_before_training(keys, words, config, tmp_path, capsys):
    assert fstep("train", config, *keys) == 2
    assert words in capsys.readouterr().err
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_plain_text_has_no_prompt_to_answer(config):
    with pytest.raises(InputError, match=r"eval\.scores needs rows that have a prompt"):
        call(config, eval_data=[{"text": "one two"}])


def turns(*texts, **last):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return {"messages": [*messages[:-1], messages[-1] | last]}


@pytest.mark.parametrize(
    ("rows", "data", "answers"),
    [
        ([turns("a", "b", "c", "d"), turns("a", "b", "c"), turns("a", "b", "c", "d", weight=0)], {}, ["d", None, None]),
        ([{"completion": " 100", "prompt": "50 + 50 ="}], {"targets": "all"}, [" 100"]),
        ([{"prompt": "a", "completion": "y"}], {"chat": True}, ["y"]),
        ([{"Question": "b", "Answer": "007"}], {}, ["007"]),
        ([{"instruction": "a", "input": "b", "output": "c"}], {}, ["c"]),
        ([{"q": "a", "r": "b"}], {"columns": {"prompt": "q", "completion": "r"}}, ["b"]),
        ([{"prompt": "a", "completion": "b"}], {"function": "twice.py:twice"}, ["b", "x"]),
    ],
)
def test_the_answer_is_the_one_that_follows_the_prompt(rows, data, answers, tmp_path, monkeypatch):
    def look(answer):
        seen.append(answer)
        return [0] * len(answer)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "twice.py").write_text("def twice(row):\n    return [row, row | {'completion': 'x'}]\n")
    seen, path = [], write_rows(tmp_path / "rows.jsonl", rows)
    config = {"output": "run", "model": {"name": save_model(tmp_path / "model")}, "data": {"path": path, **data}}
    call(config | {"eval": {"path": path, "scores": [look], "max_new_tokens": 1, "at_start": False}})
    assert seen == [answers]


def test_a_score_that_never_applies_cannot_choose_the_best_checkpoint(config):
    def never(completions):
        return [None] * len(completions)

    settings = json.loads(config.read_text()) | {"checkpoint": {"highest": "eval/score/never"}}
    settings["eval"]["scores"] = [never]
    with pytest.raises(InputError, match="None for every answer"):
        call(settings)


def test_turning_samples_off_leaves_the_scores_their_limit(config):
    assert read_config(config, ["eval.samples=0"]).eval.max_new_tokens == 4


def test_turning_the_scores_off_removes_a_limit_that_only_they_used(config):
    assert read_config(config, ["eval.samples=0", "eval.scores=[]"]).eval.max_new_tokens is None
