import json

import pytest

from fstep.data import load
from fstep.errors import InputError
from tests.data.examples import chat, shown
from tests.data.stock import CALL, NAMES, ROWS, SHAPES, TOOLS, judge, tokenizer_for, twin_disagreement

# One of each way to write a turn.
QUICK = ["cohere2", "deepseekv3", "gemma4", "glm4moe", "gptoss", "idefics3", "llama3_1_v2", "mistral", "phi3", "qwen3"]


@pytest.mark.parametrize("name", QUICK)
def test_stock_templates_train_the_assistants_turns_and_nothing_else(name):
    assert "refused" not in [judge(name, shape) for shape in SHAPES]


@pytest.mark.full
@pytest.mark.parametrize("shape", SHAPES)
def test_nearly_every_stock_template_works_and_none_is_wrong(shape):
    verdicts = [judge(name, shape) for name in NAMES]
    assert len(verdicts) > 90
    assert verdicts.count("refused") <= 0.05 * len(verdicts)


@pytest.mark.full
def test_targets_agree_with_trls_markers_but_for_text_that_the_model_does_not_generate():
    found = [pair for name in NAMES if (pair := twin_disagreement(name, "multi"))]
    assert len(found) > 50
    for only_theirs, only_ours in found:
        assert not only_theirs.replace("<think>", "").replace("</s>", "").strip()  # a prefill; the document's end
        assert not only_ours.strip()


def test_qwen3_gets_a_sequence_a_turn_since_it_drops_earlier_reasoning():
    messages = chat("user", "a", "assistant", "<think>\nb\n</think>\n\nc", "user", "d", "assistant", "e")
    asked = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
    assert shown([{"messages": messages}], tokenizer_for("qwen3")) == [
        asked + "«<think>\nb\n</think>\n\nc<|im_end|>»\n",
        asked
        + "c<|im_end|>\n<|im_start|>user\nd<|im_end|>\n<|im_start|>assistant\n«<think>\n\n</think>\n\ne<|im_end|>»\n",
    ]


def test_reasoning_that_a_template_always_drops_is_trained_after_its_generation_prompt():
    messages = chat("user", "a", "assistant", "<think>\nb</think>c")
    (text,) = shown([{"messages": messages}], tokenizer_for("deepseek_r1_distill"))
    assert text.replace("\uff5c", "|").endswith("a<|Assistant|><think>\n«b</think>c<|end▁of▁sentence|>»")


@pytest.mark.parametrize(
    ("name", "row", "ends"),
    [
        ("phi3", "single", ["<|end|>"]),
        ("llama3_1_v2", "single", ["<|eot_id|>"]),
        ("cohere2", "single", ["<|END_OF_TURN_TOKEN|>"]),
        ("glm4moe", "tools", ["<|user|>", "<|observation|>"]),
        ("gptoss", "tools", ["<|return|>", "<|call|>"]),
    ],
)
def test_the_terminators_are_the_tokens_that_stop_the_model(name, row, ends):
    tokenizer = tokenizer_for(name)
    assert load([ROWS[row]], tokenizer).terminators == set(tokenizer.convert_tokens_to_ids(ends))


@pytest.mark.parametrize("name", ["qwen2_5", "deepseekv3", "smollm2"])
def test_arguments_give_the_same_tokens_as_a_string_or_an_object(name):
    as_string = json.loads(json.dumps(ROWS["tools"]))
    as_string["messages"][1]["tool_calls"][0]["function"]["arguments"] = '{"city":"MINE8"}'
    first, second = shown([ROWS["tools"], as_string], tokenizer_for(name))
    assert first == second
    assert '{"city": "MINE8"}' in first.split("«")[1].split("»")[0]


@pytest.mark.parametrize(
    ("name", "reply", "message"),
    [
        ("gptoss", {"tool_calls": [CALL, CALL]}, "leaves out a tool call"),
        ("llama3_1", {"content": "Looking.", "tool_calls": [CALL]}, "leaves out the assistant's text"),
    ],
)
def test_a_turn_that_a_template_writes_only_in_part_is_refused(name, reply, message):
    row = {"messages": [*chat("user", "a"), {"role": "assistant", **reply}], "tools": TOOLS}
    with pytest.raises(InputError, match=message):
        load([row], tokenizer_for(name))


def test_a_template_that_writes_the_date_is_reported_until_it_is_given_one():
    tokenizer, rows = tokenizer_for("llama3_2"), [ROWS["single"]]
    assert "writes the date" in load(rows, tokenizer).summary()
    assert "date" not in load(rows, tokenizer, template_options={"date_string": "1 May 2001"}).summary()
