"""What a reward is given, what it may return, and where sampling stops."""

import json
import re
import signal
import threading
from collections import UserDict

import attrs
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import fstep
from fstep import InputError, Key, objectives, testing, waiting
from fstep.chat.answers import Answers
from fstep.models.sampler import Reply
from fstep.objectives.rl import checks
from tests.data.stock import tokenizer_for
from tests.families import save_model
from tests.objectives.rl.agents import Script, ask, play
from tests.runs import fstep as command
from tests.runs import history, make_config, make_rows, on_policy, train
from tests.tokenizer import small_tokenizer


@pytest.mark.parametrize(
    ("said", "answer", "reward"),
    [
        ("3/4", "1/4", 0),
        (r"\frac{3}{4}", r"\frac{1}{4}", 0),
        (r"so $\dfrac{3}{4}$.", 0.75, 1),
        (r"-2\frac12", "-2 1/2", 1),
        ("2½", 2.5, 1),
        ("-$5", 5, 0),
        (r"-\$5", -5, 1),
        ("\u22125", 5, 0),
        ("\u22125", -5, 1),
        ("pages 3\u20135", 5, 1),
        ("9{,}500", 9500, 1),
        (r"9\,500", "9,500", 1),
        ("9\u202f500", 9500, 1),
        ("3,4,5", 5, 1),
        ("答案是42", 42, 1),
        ("\uff14\uff12", 42, 1),
        (r"1.5 \times 10^{-7}", 1.5e-7, 1),
        ("2^{10}", 1024, 1),
        ("12 cm^2 of H2O for x_1", 12, 1),
        ("wait...5", 5, 1),
        (r"\boxed{42}, as 6 times 7", 42, 1),
        ("1/0", 0, 0),
        ("9" * 5000 + "^999", 9, 0),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_final_number_reads_a_number_as_a_person_does(said, answer, reward):
    assert checks.final_number([said], [answer]) == [reward]


def test_a_built_in_reward_reads_the_assistants_last_message_and_no_result():
    episode = [{"role": "assistant", "content": "1"}, {"role": "tool", "content": "2"}]
    assert checks.final_number([episode] * 2, [1, 2]) == checks.exact_match([episode] * 2, [1, 2]) == [1, 0]


def other_eos(folder, **options):
    """A ChatML model whose EOS is not the template's end of turn."""
    save_model(folder, eos_token_id=0)
    return fstep.models.load(folder, eos_token="<|pad|>", **options)


def test_a_conversation_stops_at_its_templates_end_of_turn_unless_the_run_began_before_that(tmp_path):
    def stops(model, rows):
        def sampler(*arguments):
            stop_sets.append(arguments[4].stop)
            return Script("yes<|im_end|>", end="")(*arguments)

        stop_sets = []
        prepared, seen = play(model, params, sampler, rows)
        return stop_sets[0], prepared.metrics["cut_off"], seen["completions"][0]

    model, params = other_eos(tmp_path)
    said = [{"role": "assistant", "content": "yes"}]
    assert stops(model, [ask("go")]) == ({0, 2}, 0, said)
    assert stops(model, [{"prompt": "go"}]) == ({0}, 1, "yes")


def test_generate_and_the_export_stop_where_training_did(tmp_path, capsys):
    arguments = on_policy(tmp_path, "grpo")
    every = list(fstep.models.load(tmp_path / "model")[0].tokenizer.get_vocab())
    train(*arguments, f"objective.stop={json.dumps(every)}", "train.steps=1", "eval=null")
    assert history(tmp_path / "run")[0]["completion_length"] == 1
    capsys.readouterr()
    assert command("generate", tmp_path / "run", "what is") == 0
    assert capsys.readouterr().out == "\n"
    assert len(json.loads((tmp_path / "run/export/generation_config.json").read_text())["eos_token_id"]) == len(every)


@pytest.mark.parametrize(
    ("name", "prompt", "said", "content", "reasoning"),
    [
        ("smollm2", "", "<think>mine</think> a , b .", "<think>mine</think> a , b .", None),
        ("qwen3", "", "<think>\n1\n</think>\n\n2", "2", "1"),
        ("qwen3", "", "<think>\n1", "", "1"),
        ("deepseek_r1_distill", "<think>\n", "1</think>2", "2", "1"),
        (
            "gptoss",
            "",
            "<|channel|>analysis<|message|>1<|end|><|start|>assistant<|channel|>final<|message|>2",
            "2",
            "1",
        ),
        ("gemma4", "", "<|channel>thought\n1<channel|>2", "2", "1"),
    ],
)
def test_a_reward_reads_the_answer_without_the_models_own_reasoning(name, prompt, said, content, reasoning):
    tokenizer = tokenizer_for(name)
    reply = Reply([*tokenizer.encode(said), tokenizer.encode("no")[0]], finished=True)  # any token may be a stop
    (message,) = Answers(tokenizer).completion(ask("go")["prompt"], tokenizer.encode("go" + prompt), reply)
    assert (message["content"], message.get("reasoning_content")) == (content, reasoning)


def test_the_whole_text_has_an_opening_tag_that_the_template_wrote_and_no_stop_token():
    tokenizer = tokenizer_for("deepseek_r1_distill")
    reply = Reply([*tokenizer.encode("1</think>2"), tokenizer.eos_token_id], finished=True)
    written = Answers(tokenizer).written(ask("go")["prompt"], tokenizer.encode("go<think>\n"), reply)
    assert written == "<think>\n1</think>2"


def test_a_plain_completion_keeps_tags_of_reasoning_that_are_special_tokens():
    tokenizer = small_tokenizer()
    tokenizer.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    reply = Reply(tokenizer.encode("[THINK]one[/THINK]<|pad|>yes"), finished=False)
    assert Answers(tokenizer).completion("go", tokenizer.encode("go"), reply) == "[THINK]one[/THINK]yes"


def test_the_row_at_fault_is_found_in_a_few_calls(roomy):
    def picky(answer):
        sizes.append(len(answer))
        return [1 / value for value in answer]

    sizes = []
    examples = fstep.data.load([ask("go", answer=n - 21) for n in range(32)], roomy[0].tokenizer, kinds=("prompt",))
    with pytest.raises(InputError, match=re.escape(f"on {examples[21].origin}.")):
        objectives.grpo(roomy[0], [picky], sampler=Script("no"), group_size=2).prepare(roomy[1], list(examples), Key(0))
    assert sizes == [64, 32, 16, 8, 4, 2, 1, 1]


def test_a_continuation_keeps_its_first_space_and_the_words_that_it_was_given():
    backend = Tokenizer(models.WordLevel({"</s>": 0, "▁it": 1, "▁is": 2, "▁.": 3}, "</s>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    answers = Answers(
        PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", clean_up_tokenization_spaces=True)
    )
    assert answers.completion("it", [1], Reply([2, 3, 0], True)) == " is ."
    begun = [*ask("go")["prompt"], {"role": "assistant", "content": "it"}]
    assert answers.completion(begun, [1], Reply([2], False)) == [{"role": "assistant", "content": "it is"}]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("sys.exit(0)", "raised SystemExit(0)"),
        ("torch.ones(n, 2)", "returned tensor([1., 1.]), not a finite number or None"),
        ("torch.tensor(1.0)", "returned a Tensor, not a list of 2 numbers"),
        ("[1e308] * n", "returned 1e+308, which is beyond 1e+30"),
        ("[10**400] * n", "returned 1000"),
        ("dict.fromkeys(range(n), 1.0)", "returned a dict, not a list of 2 numbers"),
        ("set(range(n))", "returned a set"),
        ("['1'] * n", "returned '1', not a finite number or None"),
        ("[1j] * n", "returned 1j"),
        ("time.sleep(60)", "did not return within 0.2 seconds (objective.reward_timeout)"),
        ("asyncio.sleep(60)", "did not return within 0.2 seconds"),
        ("re.match('(a+)+b', 'a' * 60)", "did not return within 0.2 seconds"),
    ],
)
def test_a_reward_that_misbehaves_is_an_error_that_names_it(result, message, roomy):
    exec(f"import asyncio, re, sys, time, torch\ndef mine(completions, n=2): return {result}", names := {})
    options = {"group_size": 2, "reward_timeout": 0.2 if "within" in message else 60}
    objective = objectives.grpo(roomy[0], [names["mine"]], sampler=Script("no"), **options)
    with pytest.raises(InputError) as error:
        objective.prepare(roomy[1], testing.ragged_examples("prompt", 1), Key(0))
    assert f"The reward mine {message}" in str(error.value)


def test_a_reward_runs_on_the_main_thread_where_alarms_work_and_has_a_time_limit_on_any_other():
    assert waiting.call_with_limit(lambda: signal.signal(signal.SIGPROF, signal.SIG_DFL), 10) == signal.SIG_DFL
    with pytest.raises(waiting.OverdueError):
        waiting.run_all([lambda: waiting.call_with_limit(lambda: threading.Event().wait(30), 0.1)], 1)


HANGS = """
import os, signal, sys, time
steps = []
def mine(completions):
    steps.append(0)
    if len(steps) >= 2 and (how := os.environ.get("HOW")):
        if how == "SIGTERM":
            os.kill(os.getpid(), signal.SIGTERM)
        sys.exit(0) if how == "exit" else time.sleep(60)
    return [len(text) for text in completions]
"""


@pytest.mark.parametrize(
    ("how", "status", "message"),
    [("exit", 2, "raised SystemExit"), ("hang", 2, "did not return"), ("SIGTERM", 75, "without waiting for a reward")],
)
def test_a_run_whose_reward_exits_or_hangs_is_saved(how, status, message, tmp_path, monkeypatch, capsys):
    (tmp_path / "mine.py").write_text(HANGS)
    arguments = (
        make_config(tmp_path, kind="grpo"),
        f"objective.rewards=[{tmp_path}/mine.py:mine]",
        "objective.max_new_tokens=2",
    )
    monkeypatch.setattr(waiting, "GRACE_SECONDS", 0.1)
    monkeypatch.setenv("HOW", how)
    assert command("train", *arguments, f"objective.reward_timeout={0.5 if how == 'hang' else 50}") == status
    assert message in capsys.readouterr().err
    monkeypatch.delenv("HOW")
    train(*arguments)
    assert "resumed from step 1" in capsys.readouterr().err


def test_a_run_in_which_no_reward_ever_applies_stops_and_says_so(tmp_path, capsys):
    config = make_config(tmp_path, kind="grpo", rows=[row | {"answer": "none"} for row in make_rows()])
    assert command("train", config, "objective.rewards=[final_number]", "objective.max_new_tokens=2") == 2
    assert "For 3 steps, every reward (final_number) has returned None" in capsys.readouterr().err
    assert not (tmp_path / "run/export").exists()


def test_scoring_reads_each_field_of_a_row_a_fixed_number_of_times(roomy):
    class Counted(UserDict):
        reads = 0

        def get(self, name):
            Counted.reads += 1
            return self.data.get(name)

    def reads(count):
        Counted.reads, (prompt,) = 0, testing.ragged_examples("prompt", 1)
        objective = objectives.grpo(roomy[0], [lambda answer: answer], sampler=Script("no"), group_size=count)
        objective.prepare(roomy[1], [attrs.evolve(prompt, fields=Counted(answer=1))], Key(0))
        return Counted.reads

    assert reads(200) <= 2 * reads(100)
