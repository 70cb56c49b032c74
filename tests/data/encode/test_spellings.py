"""Other trainers' spellings train what their own documentation says, and the rest is named."""

import copy
import json
import re

import numpy as np
import pytest

from fstep.data import DataConfig, load, preview
from fstep.errors import InputError
from tests.data.examples import TOKENIZER, call, chat, chatml, shown, write_jsonl
from tests.data.stock import CALL, RESPONSES, parts, tokenizer_for
from tests.tokenizer import CHATML, small_tokenizer

ASK, YES, NO = chat("user", "one"), chat("assistant", "yes"), chat("assistant", "no")
CHAT_YES, CHAT_NO = (chatml("user", "one", "assistant", f"«{answer}") for answer in ("yes", "no"))
SUM = {"name": "f", "arguments": {"a": 1}}
TOOL_TURNS = [*ASK, call("f", {"a": 1}), *chat("tool", "two"), *YES]


def said(content, **keys):
    return {"messages": [*ASK, {"role": "assistant", "content": content, **keys}]}


def summary(*rows, tokenizer=TOKENIZER, **options):
    return load(list(rows), tokenizer, **options).summary()


def weights(row):
    (tokens,) = load([row], TOKENIZER)[0].sequences
    return {TOKENIZER.decode(tokens.ids[tokens.weights == w]): w for w in set(tokens.weights.tolist()) - {0}}


OFF = {"weight": 0, "train": False, "loss": False, "loss_weight": 0.0, "training": False, "trainable": False}
OFF |= {"loss_mask": 0, "loss_scale": 0, "masked": True}


@pytest.mark.parametrize(("key", "off"), OFF.items())
def test_a_masked_turn_is_context_in_every_spelling(key, off):
    rows = [{"messages": [*ASK, NO[0] | {key: value}, *ASK, *YES]} for value in (off, type(off)(not off))]
    assert shown(rows) == [chatml("user", "one", "assistant", "no") + CHAT_YES, CHAT_NO + CHAT_YES]
    assert "not used" not in summary(*rows)
    assert shown([said([{"text": "no", key: off}, {"text": " yes"}])]) == [CHAT_YES.replace("«", "no« ")]


def test_of_several_spellings_a_zero_decides_and_a_scale_scales():
    assert weights(said("yes", loss=True, loss_scale=2.0)) == {"yes<|im_end|>": 2}
    assert "1 skipped" in summary(said("no", weight=0, train=True), said("yes"))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (said([{"text": "no ", "train": False}, {"text": "yes"}]), "no« yes<|im_end|>»"),
        (said([{"text": "no\n", "weight": 0}, {"text": "yes"}]), "no\n«yes<|im_end|>»"),
        (said([{"text": "end"}, {"text": " end", "train": False}]), "«end» end«<|im_end|>»"),
        (
            said("no yes no", train_detail=[{"begin_offset": 2, "end_offset": 5, "train": True}]),
            "no« yes» no«<|im_end|>»",
        ),
        (
            said([{"type": "reasoning", "text": "no", "train": False}, {"type": "text", "text": "no"}]),
            "«<think>\n»no«\n</think>\n\nno<|im_end|>»",
        ),
    ],
)
@pytest.mark.parametrize("tokenizer", [TOKENIZER, small_tokenizer(CHATML.replace("m.content", "m.content | trim"))])
def test_a_part_of_a_turn_has_its_own_mask(row, expected, tokenizer):
    assert shown([row], tokenizer) == [f"{chatml('user', 'one')}<|im_start|>assistant\n{expected}\n"]
    assert load([row], tokenizer).terminators == {tokenizer.eos_token_id}
    (turns,), (everything,) = (load([row], tokenizer, targets=which)[0].sequences for which in ("assistant", "all"))
    start = len(tokenizer.apply_chat_template(ASK, add_generation_prompt=True, return_dict=False))
    assert everything.weights[start:].tolist() == turns.weights[start:].tolist()


def test_ms_swifts_scaled_messages_are_one_turn():
    row = {"messages": [*ASK, NO[0] | {"loss_scale": 0.5}, {"role": "assistant", "content": " yes", "loss_scale": 2}]}
    assert weights(row) == {"no": 0.5, " yes<|im_end|>": 2}


def test_axolotls_segments_are_joined_with_nothing_added():
    segments = [{"label": False, "text": "one"}, {"label": True, "text": " yes"}, {"label": False, "text": " no"}]
    assert shown([{"segments": segments}, {"segments": json.dumps(segments)}]) == ["one« yes» no"] * 2


@pytest.mark.parametrize(
    "row",
    [
        *(said([{"type": "text", key: "yes"}]) for key in ("text", "value", "content")),
        said([{"type": "output_text", "text": "y"}, "es"]),
        said([{"type": "refusal", "refusal": "yes"}]),
        said(None, refusal="yes"),
        {"messages": [*ASK, {"role": "assistant", "content": "y", "eot": False}, *chat("assistant", "es")]},
        {"conversation": [{"human": "one", "assistant": "yes"}]},
        {"messages": [json.dumps(message) for message in ASK + YES]},
        {"messages": json.dumps(json.dumps(ASK + YES))},
        {"prompt": json.dumps(ASK), "completion": json.dumps(YES)},
        {"prompt": str(ASK), "completion": str(np.array(YES))},
        {"prompt": np.array(ASK), "completion": "yes", "system": float("nan")},
        {"messages": str(np.array([ASK[0] | {"content": np.array([{"type": "text", "text": "one"}])}, *YES]))},
        {"messages": json.dumps(ASK + YES), "prompt": "", "completion": ""},
        {"messages": "", "prompt": json.dumps(ASK), "completion": "yes"},
        said("yes") | {"images": [], "image": "python:3.12", "videos": "[]"},
    ],
)
def test_each_spelling_of_a_plain_answer_gives_its_tokens(row):
    original = repr(row)
    assert shown([row]) == [CHAT_YES]
    assert repr(row) == original


@pytest.mark.parametrize(
    "row",
    [
        {"chosen_messages": ASK + YES, "rejected_messages": ASK + NO},
        {"messages": ASK + YES, "rejected_messages": ASK + NO},
        {"messages": ASK + YES, "rejected_response": "no"},
        {"messages": ASK + YES, "rejected_response": NO},
        {"query": ASK, "response": "yes", "rejected_response": "no"},
        {"prompt": str(ASK), "chosen": json.dumps(YES[0]), "rejected": str(NO)},
        {"chosen": json.dumps(ASK + YES), "rejected": json.dumps(ASK + NO)},
        {"input": json.dumps({"messages": ASK}), "preferred_output": str(YES), "non_preferred_output": str(NO)},
    ],
)
def test_each_spelling_of_a_pair_gives_its_tokens(row):
    assert shown([row], kinds=["pair"]) == [CHAT_YES, CHAT_NO]


@pytest.mark.parametrize(
    "text",
    [
        '[{"name": "a", "value": 1}]',
        '{"role": "admin", "content": "a"}',
        '{"role": "user", "name": "a"}',
        '{"from": "human", "value": "a"} is a message',
        '{"sent": {"role": "user", "content": "a"}}',
    ],
)
def test_json_that_is_no_conversation_stays_text(text):
    assert shown([{"prompt": "one", "completion": text}]) == [f"one«{text}<|im_end|>»"]


def blocks(role, *content):
    return {"role": role, "content": list(content)}


@pytest.mark.parametrize(
    "turns",
    [
        [call("f", json.dumps(json.dumps({"a": 1}))), *chat("tool", "two"), *YES],
        [call("f", "{'a': 1}"), *chat("tool", [{"type": "text", "value": "two"}]), *YES],
        [*chat("tool_call", json.dumps(SUM), "tool_response", "two"), *YES],
        [blocks("assistant", {"type": "tool_call", "value": json.dumps(SUM)}), *chat("tool", "two"), *YES],
        [
            blocks("assistant", {"type": "tool_use", "id": "t", "name": "f", "input": {"a": 1}}),
            blocks("user", {"type": "tool_result", "tool_use_id": "t", "content": parts("text", "two")}),
            *YES,
        ],
        [blocks("assistant", {"type": "tool_call", **SUM}, {"type": "tool_result", "output": "two"}, "yes")],
        [call("f", {"a": 1}) | {"tool_responses": [{"name": "f", "response": "two"}], "content": "yes"}],
        [call("f", {"a": 1}), {"role": "user", "tool_responses": [{"name": "f", "response": "two"}]}, *YES],
    ],
)
def test_each_spelling_of_a_call_and_its_result_gives_openais_tokens(turns):
    row = {"messages": ASK + turns}
    original = copy.deepcopy(row)
    assert shown([row]) == shown([{"messages": TOOL_TURNS}])
    assert row == original


def test_ms_swifts_calls_join_the_text_before_them():
    two = {"role": "assistant", "content": "yes", "tool_calls": [SUM, SUM]}
    rows = [{"messages": [*ASK, *YES, *chat("tool_call", json.dumps(SUM)) * 2]}, {"messages": [*ASK, two]}]
    assert len(set(shown(rows))) == 1


def test_each_spelling_of_a_tool_gives_the_same_tokens():
    schema = {"type": "object"}
    function = {"name": "f", "parameters": schema}
    tools = [
        {"type": "function", "function": function},
        {"type": "function", "function": json.dumps(function)},
        {"name": "f", "parameters": json.dumps(schema)},
        {"name": "f", "input_schema": schema},
    ]
    assert len(set(shown([{"messages": TOOL_TURNS, "tools": [tool]} for tool in tools]))) == 1


def test_gemmas_tool_responses_are_context_in_the_templates_own_tokens():
    tokenizer = tokenizer_for("gemma4")
    row = said("yes", tool_calls=[CALL], tool_responses=RESPONSES)
    (text,) = shown([row], tokenizer)
    assert re.sub("[«»]", "", text) == tokenizer.apply_chat_template(row["messages"], tokenize=False)
    assert '»response:MINE7{sky:<|"|>OTHER2<|"|>}<tool_response|>«yes<turn|>»' in text


def test_a_tool_response_may_be_an_empty_list():
    tokenizer = tokenizer_for("gemma4")
    row = said("yes", tool_calls=[CALL], tool_responses=[RESPONSES[0] | {"response": []}])
    (text,) = shown([row], tokenizer)
    assert re.sub("[«»]", "", text) == tokenizer.apply_chat_template(row["messages"], tokenize=False)


@pytest.mark.parametrize(("name", "key"), [("qwen3", "reasoning_content"), ("gptoss", "thinking")])
def test_reasoning_of_any_spelling_goes_where_the_template_takes_it(name, key):
    rows = [
        *(said("yes", **{spelling: "so"}) for spelling in ("reasoning_content", "thinking", "reasoning")),
        said("yes", reasoning_content=parts("text", "so")),
        said(parts("reasoning", "so", "text", "yes")),
        said([{"type": "reasoning", "value": "so"}, {"type": "text", "value": "yes"}]),
        said([{"type": "thinking", "thinking": "so"}, {"type": "text", "text": "yes"}]),
        said([{"type": "thinking", "thinking": parts("text", "so")}, {"type": "text", "text": "yes"}]),
    ]
    tokenizer = tokenizer_for(name)
    (text,) = set(shown(rows, tokenizer))
    own = tokenizer.apply_chat_template(said("yes", **{key: "so"})["messages"], tokenize=False)
    assert re.sub("[«»]", "", text) == own
    assert re.search("«.*so.+yes.*»", text, re.DOTALL)


def test_a_reasoning_part_gets_a_think_block_where_the_template_has_none():
    assert shown([said(parts("reasoning", "so", "text", "yes"))]) == shown([said("<think>\nso\n</think>\n\nyes")])


def test_a_rows_own_settings_are_read():
    tokenizer = tokenizer_for("qwen3")
    rows = [{"prompt": ASK, "enable_thinking": flag} for flag in (False, "false", True, None)]
    assert [text.endswith("</think>\n\n") for text in shown(rows, tokenizer)] == [True, True, False, False]
    row = {"query": "one", "response": "yes", "history": [["a", "b"]], "system": "s"}
    assert shown([row], chat=True) == [chatml("system", "s", "user", "a", "assistant", "b") + CHAT_YES]


@pytest.mark.parametrize(
    "row", [{"prompt": ASK + chat("assistant", "the sum")}, said("the sum", prefix=True), said("the sum", partial=True)]
)
def test_a_prompt_that_ends_in_the_assistants_first_words_is_continued(row):
    assert shown([row], kinds=["prompt"]) == [chatml("user", "one") + "<|im_start|>assistant\nthe sum"]
    assert load([row], TOKENIZER, kinds=["prompt"])[0].fields["prompt"] == ASK + chat("assistant", "the sum")


def test_first_words_survive_a_cut_and_an_answer_that_is_left_out_is_noted():
    short = {"prompt": ASK + chat("assistant", "the")}
    limit = len(load([short], TOKENIZER)[0].sequences[0])
    assert shown([{"prompt": ASK + YES + short["prompt"]}], max_length=limit) == shown([short])
    assert "note on 1: the assistant's last turn is taken for the answer" in summary(said("yes"), kinds=["prompt"])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])
def test_first_words_that_open_a_think_block_open_only_one(name):
    (text,) = shown([{"prompt": ASK + chat("assistant", "<think>\nso")}], tokenizer_for(name))
    assert text.endswith("<think>\nso")
    assert text.count("think>") == 1


def test_every_key_that_is_not_used_is_named_with_a_count(tmp_path):
    deep = said([{"type": "text", "text": "yes", "lang": "en"}], mood=1, tool_calls=[{"index": 0, "function": SUM}])
    many = {f"k{number}": number for number in range(30)}
    rows = [
        deep | {"chat_template_kwargs": {"fps": 2}},
        said("yes", mood=2, nothing=None) | many,
        said("no") | {"k0": 1},
    ]
    config = DataConfig(path=str(write_jsonl(tmp_path / "a.jsonl", rows)))
    for text in load(config, TOKENIZER).summary(), preview.preview(config, TOKENIZER):
        for name in "lang in a content part", "index in a tool call", "fps in chat_template_kwargs", "k29":
            assert f"{name} (1 row)" in text
        assert "mood in a message (2 rows)" in text
        assert "k0 (2 rows)" in text
        assert "nothing" not in text
        assert "warning" not in text


def test_a_key_is_used_only_where_the_template_makes_something_of_it():
    tokenizer = small_tokenizer(CHATML.replace("{{ m.role }}", "{{ m.role }}{{ m.name if m.role == 'user' }}"))
    assert "not used" not in summary({"messages": [ASK[0] | {"name": "a"}, *YES]}, tokenizer=tokenizer)
    assert "name in a message (1 row)" in summary(said("yes", name="a"), tokenizer=tokenizer)


def test_what_a_pair_does_not_read_is_named():
    pair = {"chosen": ASK + YES, "rejected": ASK + NO}
    assert "not used" not in summary(pair | {"prompt": "one"})
    assert "not used: prompt" in summary(pair | {"prompt": chat("system", "s") + ASK})
    row = {"input": {"messages": ASK, "parallel_tool_calls": True}, "chosen": YES, "rejected": NO}
    assert "parallel_tool_calls in input (1 row)" in summary(row)


def test_rows_whose_keys_all_differ_make_a_summary_of_bounded_size():
    text = summary(*(said("yes", **{f"mask{n}": 1}) | {f"k{n}": 1} for n in range(300)))
    assert text.count("further keys (100 rows)") == 2
    assert text.count("warning") == 200


@pytest.mark.parametrize(
    ("row", "words"),
    [
        *((said("yes", **{key: 0}), f'{key} in a message is not read.*"weight": 0') for key in ("mask", "doTrain")),
        (said([{"text": "yes", "sample_weight": 2}]), 'sample_weight in a content part is not read.*"weight"'),
        (said("yes") | {"sample_weight": "0.5"}, "'sample_weight' does not mask or weigh.*a weight on each assistant"),
        ({"input_ids": [5, 6], "response_mask": [0, 1]}, "'response_mask' does not mask or weigh.*loss_mask"),
        ({"messages": [ASK[0] | {"masked": False}, *YES]}, 'a user message is marked to be trained.*"all"'),
        (said("a <tool_response>b</tool_response> c"), 'has <tool_response> in its text.*"tool"'),
        ({"system_prompt": "s", "question": "a", "response": "b"}, "system_prompt is left out.*data.chat = true"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "the model has a chat template.*data.chat = true"),
        ({"prompt": "a"}, "the model has a chat template.*data.chat = true"),
    ],
)
def test_a_row_that_may_not_train_as_meant_gets_a_warning(row, words):
    assert re.search(f"warning on 2: .*{words}", summary(row, row))


def test_strings_get_no_warning_where_they_are_right():
    row = {"prompt": "one", "completion": "yes"}
    texts = [
        summary(row, chat=True),
        summary(row, tokenizer=small_tokenizer(None)),
        summary(row | {"prompt": chatml("user", "one")}),
        summary({"text": "one two", "training_set": "a"}),
    ]
    assert "warning" not in "".join(texts)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (said("a", masked="yes"), "masked is not true or false"),
        (said("a", loss_mask=[0, 1]), "loss_mask is not a finite number"),
        (said("a", weight=2, loss_scale=3), "two different weights"),
        (said("a", train_detail=[{"begin_offset": 4, "end_offset": 9}]), "lie outside the text"),
        (said("", tool_calls=[SUM | {"weight": 0}, SUM]), "calls of one turn have different weights"),
        (said([{"type": "text"}]), "the type text has no text"),
        (said("", tool_calls=[SUM | {"arguments": '"[1]"'}]), "arguments are not an object"),
        ({"messages": chat("user", parts("reasoning", "a")) + YES}, "only the assistant has reasoning"),
        ({"prompt": json.dumps(ASK * 2)[:-9], "completion": "yes"}, "prompt is not valid JSON"),
        ({"segments": [{"text": "a"}]}, "a segment is not a text and a true or false label"),
        (said("a") | {"videos": ["a.mp4"]}, "the field 'videos'"),
        (said("<audio>") | {"audio": "7"}, "the field 'audio'"),
        (said([{"type": "input_audio", "input_audio": {}}]), "a message holds more than text"),
        (said("a") | {"images": ["a.png"]}, "pictures"),
        ({"question": "a", "answer": "b", "image": "a.JPG"}, "pictures"),
        ({"text": "a", "image": {"bytes": b"a"}}, "pictures"),
        ({"text": "<image> a", "images": ["a.png"]}, "pictures"),
        (said("a", images=["abc"]), "pictures"),
        ({"messages": [*TOOL_TURNS[:2], blocks("tool", {"type": "image", "source": {}}), *YES]}, "more than text"),
    ],
)
def test_a_row_that_cannot_train_as_it_says_is_refused(row, message):
    with pytest.raises(InputError, match="row 1: .*" + re.escape(message)):
        load([row], TOKENIZER)


def test_plain_text_trains_without_the_links_beside_it_which_the_summary_names():
    row = {"text": "one two", "image_url": "https://example.org/a.jpg", "videos": ["a.mp4"]}
    assert shown([row]) == shown([{"text": "one two"}])
    assert "carried along, not trained: image_url (1 row), videos (1 row)" in summary(row)


@pytest.mark.parametrize("truncation", ["left", "right", "split"])
@pytest.mark.parametrize("spelt", [list, json.dumps])
def test_a_field_with_a_value_for_each_token_is_cut_with_the_tokens(truncation, spelt):
    ids = list(range(10, 22))
    row = {"input_ids": ids, "attention_mask": [0, *[1] * 10, 0], "gain": spelt([[i, -i] for i in ids]), "tags": [1, 2]}
    dataset = load([row], TOKENIZER, max_length=6, truncation=truncation)
    assert len(dataset) == 1 + (truncation == "split")
    for example in dataset:
        assert example.fields == {"gain": [[i, -i] for i in example.sequences[0].ids.tolist()], "tags": [1, 2]}
