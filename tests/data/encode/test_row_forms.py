import copy
import json
import re

import numpy as np
import pytest

from fstep.data import load
from fstep.errors import InputError
from tests.data.examples import TOKENIZER, call, chat, chatml, shown

ASK, YES, NO = chat("user", "one"), chat("assistant", "yes"), chat("assistant", "no")
STRING_YES, STRING_NO = "one« yes<|im_end|>»", "one« no<|im_end|>»"
CHAT_YES, CHAT_NO = (chatml("user", "one", "assistant", f"«{answer}") for answer in ("yes", "no"))
HUMAN, GPT = {"from": "human", "value": "one"}, {"from": "gpt", "value": "yes"}
PARTS = [{"type": "text", "text": "o"}, {"type": "text", "text": "ne"}]


@pytest.mark.parametrize(
    ("row", "kind", "expected"),
    [
        ({"text": "a yes"}, "sequence", ["a« yes<|im_end|>»"]),
        ({"prompt": "one", "completion": " yes"}, "sequence", [STRING_YES]),
        ({"question": "one", "answer": " yes"}, "sequence", [STRING_YES]),
        ({"instruction": "one", "response": " yes"}, "sequence", [STRING_YES]),
        ({"input": "one", "output": " yes"}, "sequence", [STRING_YES]),
        ({"prompt": "one", "completion": " yes<|im_end|>"}, "sequence", [STRING_YES]),
        ({"prompt": "one", "completion": " yes", "label": "maths"}, "sequence", [STRING_YES]),
        ({"prompt": "one", "completion": " yes", "messages": None}, "sequence", [STRING_YES]),
        ({"prompt": None, "completion": None, "messages": ASK + YES}, "sequence", [CHAT_YES]),
        ({"messages": ASK + YES}, "sequence", [CHAT_YES]),
        ({"messages": [{"role": "User", "content": PARTS, "name": None}, *YES]}, "sequence", [CHAT_YES]),
        ({"prompt": ASK, "completion": YES}, "sequence", [CHAT_YES]),
        ({"prompt": ASK, "completion": "yes"}, "sequence", [CHAT_YES]),
        ({"prompt": "one", "completion": ASK + YES}, "sequence", [CHAT_YES]),
        ({"conversations": [HUMAN, GPT]}, "sequence", [CHAT_YES]),
        ({"instruction": "one", "output": "yes"}, "sequence", [CHAT_YES]),
        ({"instruction": "one", "input": "", "output": "yes", "text": "unused"}, "sequence", [CHAT_YES]),
        ({"instruction": "one", "context": None, "response": "yes"}, "sequence", [CHAT_YES]),
        ({"prompt": "one", "chosen": " yes", "rejected": " no"}, "pair", [STRING_YES, STRING_NO]),
        ({"chosen": "one yes", "rejected": "one no"}, "pair", [STRING_YES, STRING_NO]),
        ({"chosen": "one not", "rejected": "one no"}, "pair", ["one« not<|im_end|>»", STRING_NO]),
        ({"prompt": ASK, "chosen": YES, "rejected": NO}, "pair", [CHAT_YES, CHAT_NO]),
        ({"chosen": ASK + YES, "rejected": ASK + NO}, "pair", [CHAT_YES, CHAT_NO]),
        (
            {"prompt": "one", "chosen": ASK + YES, "rejected": ASK + NO, "messages": ASK + YES},
            "pair",
            [CHAT_YES, CHAT_NO],
        ),
        ({"instruction": "one", "input": "", "chosen": "yes", "rejected": "no"}, "pair", [CHAT_YES, CHAT_NO]),
        ({"conversations": [HUMAN], "chosen": GPT, "rejected": GPT | {"value": "no"}}, "pair", [CHAT_YES, CHAT_NO]),
        (
            {"input": {"messages": ASK}, "preferred_output": YES, "non_preferred_output": NO},
            "pair",
            [CHAT_YES, CHAT_NO],
        ),
        ({"prompt": "one", "completion": " no", "label": False}, "labelled", [STRING_NO]),
        ({"messages": ASK + YES, "label": "TRUE"}, "labelled", [CHAT_YES]),
        ({"prompt": "one"}, "prompt", ["one"]),
        ({"prompt": ASK}, "prompt", [chatml("user", "one") + "<|im_start|>assistant\n"]),
    ],
)
def test_each_form_is_recognised_and_left_unchanged(row, kind, expected):
    original = copy.deepcopy(row)
    assert load([row], TOKENIZER).kind == kind
    assert shown([row]) == expected
    assert row == original


def test_alpaca_keeps_its_system_history_and_input():
    row = {"system": "s", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": "e"}
    assert shown([row]) == [chatml("system", "s", "user", "a", "assistant", "b", "user", "c\n\nd", "assistant", "«e")]


def test_sharegpt_keeps_the_system_turn():
    expected = [chatml("system", "s", "user", "one", "assistant", "«yes")]
    assert shown([{"conversations": [{"from": "system", "value": "s"}, HUMAN, GPT]}]) == expected
    assert shown([{"conversations": [HUMAN, GPT], "system": "s"}]) == expected


def test_sharegpt_tool_turns_equal_openai_ones():
    schema = {"name": "f", "parameters": {}}
    turns = [
        HUMAN,
        {"from": "function_call", "value": '{"name": "f", "arguments": {"a": 1}}'},
        {"from": "observation", "value": "two"},
        GPT,
    ]
    messages = [*ASK, call("f", {"a": 1}), *chat("tool", "two"), *YES]
    assert shown([{"conversations": turns, "tools": json.dumps([schema])}]) == shown(
        [{"messages": messages, "tools": [{"type": "function", "function": schema}]}]
    )


def test_chat_turns_strings_into_messages():
    row = {"system": "s", "question": "one", "answer": "yes"}
    assert shown([row], chat=True) == [chatml("system", "s", "user", "one", "assistant", "«yes")]
    assert "not trained: system" in load([row], TOKENIZER).summary()


@pytest.mark.parametrize(
    ("row", "ids", "weights"),
    [
        ({"input_ids": [5, 6, 7]}, [5, 6, 7], [0, 1, 1]),
        ({"input_ids": np.array([5, 6, 7]), "labels": np.array([-100, -100, 7])}, [5, 6, 7], [0, 0, 1]),
        ({"input_ids": [5, 6, 7], "completion_mask": [0, 1, 0]}, [5, 6, 7], [0, 1, 0]),
        # The pad token is the terminator too: only its position tells them apart.
        ({"input_ids": [5, 2, 2, 2], "attention_mask": [1, 1, 0, 0]}, [5, 2], [0, 1]),
    ],
)
def test_token_rows_are_trained_where_their_labels_say(row, ids, weights):
    (tokens,) = load([row], TOKENIZER)[0].sequences
    assert (tokens.ids.tolist(), tokens.weights.tolist()) == (ids, weights)


def test_other_fields_are_carried_untouched():
    extra = {"Id": "007", "score": 0.5, "tags": ["a", {"b": None}], "nothing": None}
    assert load([{"text": "one two", **extra}], TOKENIZER)[0].fields == extra


def test_labels_become_bools():
    rows = [{"prompt": "one", "completion": " two", "label": label} for label in (True, 0, "false", "1")]
    assert [example.fields["label"] for example in load(rows, TOKENIZER)] == [True, False, False, True]


def test_the_objective_settles_a_row_that_has_several_readings():
    row = {"prompt": "one", "completion": " two", "chosen": " yes", "rejected": " no"}
    assert shown([row], kinds=["sequence"]) == ["one« two<|im_end|>»"]
    assert shown([row], kinds=["pair"]) == [STRING_YES, STRING_NO]
    assert shown([row], kinds=["prompt"]) == ["one"]
    assert load([row], TOKENIZER, kinds=["prompt"])[0].fields == row


def test_a_conversation_read_as_a_prompt_loses_its_answer():
    dataset = load([{"messages": ASK + YES}], TOKENIZER, kinds=["prompt"])
    assert dataset[0].fields["prompt"] == ASK
    assert shown([{"messages": ASK + YES}], kinds=["prompt"]) == shown([{"prompt": ASK}])
    assert dataset.terminators == {TOKENIZER.eos_token_id}


@pytest.mark.parametrize(
    ("row", "kind", "message"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "sequence", 'holds preference pairs, not sequences.*"dpo"'),
        ({"messages": ASK + YES}, "pair", 'holds sequences, not preference pairs.*chosen and rejected.*"sft"'),
        ({"prompt": "a", "completion": "b"}, "labelled", "true or false label"),
        ({"prompt": "a", "completion": "b", "label": False}, "sequence", 'its label is false.*"kto"'),
        ({"prompt": "a", "completion": "b", "label": 2}, "labelled", "the label is not true or false"),
        ({"mr": "a", "ref": "b"}, "sequence", "its fields are 'mr', 'ref'.*data.columns"),
    ],
)
def test_data_of_another_kind_is_refused_by_name(row, kind, message):
    with pytest.raises(InputError, match=message):
        load([row], TOKENIZER, kinds=[kind])


def test_columns_override_the_usual_names():
    row = {"a": "one", "b": " yes", "prompt": "x", "answer": "y", "messages": ASK + NO}
    assert shown([row], columns={"prompt": "a", "completion": "b"}) == [STRING_YES]
    assert shown([row], columns={"text": "b"}) == [" yes«<|im_end|>»"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"promt": "a"}, "data.columns.promt is not a column. Did you mean prompt?"),
        ({"ask": "prompt"}, 'the other way round: prompt = "ask"'),
        ({"prompt": "aks"}, "no field 'aks', which data.columns.prompt names: Did you mean ask?"),
        ({"text": "ask", "chosen": "answer"}, "data.columns.chosen has no use"),
    ],
)
def test_a_wrong_column_is_refused(columns, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load([{"ask": "a", "answer": "b"}], TOKENIZER, columns=columns, kinds=["sequence"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a", "answer": "b", "solution": "c"}, "'answer' and 'solution' could each be the completion"),
        ({"prompt": "a", "completion": None}, "completion is null"),
        ({"instruction": None, "input": "a", "output": "b"}, "instruction is null"),
        ({"input_ids": [1, 2], "labels": None}, "labels is null"),
        ({"question": "a", "answer": 42}, "answer is not text: it is 42"),
        ({"messages": []}, "messages is not a list of messages"),
        ({"conversations": [{"from": "narrator", "value": "a"}]}, "message 1 of conversations has 'narrator'"),
        ({"messages": [*ASK, {"role": "assistant"}]}, "has no content: message 2"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}, *YES]}, "holds more than text"),
        ({"messages": [*ASK, YES[0] | {"weight": -1}]}, "weight is not a finite number"),
        ({"messages": [ASK[0] | {"weight": 1}, *YES]}, "only assistant messages take a weight"),
        ({"messages": [*ASK, call("f", "{broken")]}, "arguments is not valid JSON"),
        ({"messages": ASK + chat("assistant", "\ud800")}, "half of a surrogate pair"),
        ({"messages": (ASK + YES) * 2501}, "over the limit of 5,000 messages"),
        ({"chosen": "a", "rejected": "b"}, "the pair has no prompt"),
        ({"chosen": ASK + YES, "rejected": chat("user", "two") + NO}, "the pair has no shared prompt"),
        ({"input_ids": [1, 320]}, "320 is not from 0 to"),
        ({"input_ids": [1, 2.0]}, "input_ids is not a list of whole numbers"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "do not shift labels"),
        ({"input_ids": [1, 2, 3], "labels": [1]}, "differ in length"),
        ({"text": "a", "handle": object()}, "a field cannot be carried along"),
    ],
)
def test_a_row_that_is_ambiguous_or_broken_is_refused_with_its_cause(row, message):
    with pytest.raises(InputError, match="row 1: .*" + re.escape(message)):
        load([row], TOKENIZER)


def test_a_row_function_may_change_multiply_or_leave_out_rows(tmp_path):
    (tmp_path / "rows.py").write_text(
        'def build(row):\n    return [{"prompt": "one", "completion": " " + w} for w in row.pop("words")] or None\n'
    )
    rows = [{"words": ["yes", "no"]}, {"words": []}]
    function = f"{tmp_path}/rows.py:build"
    assert shown(rows, function=function) == [STRING_YES, STRING_NO]
    summary = load(rows, TOKENIZER, function=function).summary()
    assert "2 rows read, 0 cut, 1 dropped" in summary
    assert "data.function left it out" in summary
    with pytest.raises(InputError, match=r"row 1: data.function raised KeyError: 'words'"):
        load([{"text": "a"}], TOKENIZER, function=function)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_lenght": 8}, "data.max_lenght is not a key. Did you mean max_length?"),
        ({"truncation": "middle"}, "data.truncation"),
        ({"max_length": 1}, "data.max_length"),
        ({"max_length": 99, "context_length": 64}, "the model's context is 64 tokens"),
        ({"truncation": "split"}, "would part a prompt"),
        ({"targets": "all"}, "is for SFT"),
    ],
)
def test_a_wrong_option_is_refused_by_name(options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load([{"prompt": "a", "chosen": "b", "rejected": "c"}], TOKENIZER, **options)


def test_one_field_cannot_have_two_roles():
    with pytest.raises(InputError, match="prompt and completion both name the field a"):
        load([{"a": "one"}], TOKENIZER, columns={"prompt": "a", "completion": "a"})
