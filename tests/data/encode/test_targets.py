import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from fstep.data import load
from fstep.errors import InputError
from tests.data.examples import TOKENIZER, call, chat, chatml, marked, shown
from tests.tokenizer import CHATML, small_tokenizer

TWO = chat("system", "s", "user", "one", "assistant", "yes", "user", "two", "assistant", "no")
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]


def toy(prefix=None):
    """A BPE that merges a and b and adds BOS, with either of SentencePiece's ways to put a space first."""
    vocabulary = {token: i for i, token in enumerate(["<s>", "</s>", "a", "b", "c", "▁", "ab"])}
    backend = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.decoder = decoders.Fuse()
    if prefix == "normalizer":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif prefix == "metaspace":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>")


def test_a_prompt_keeps_the_tokens_that_generation_gives_it():
    tokenizer = toy()
    (tokens,) = load([{"prompt": "ca", "completion": "bc"}], tokenizer)[0].sequences
    assert marked(tokens, tokenizer) == "<s>ca«bc</s>»"
    assert tokens.ids[: tokens.targets[0]].tolist() == tokenizer.encode("ca")


def test_in_a_conversation_a_token_that_holds_any_of_the_reply_is_a_target():
    tokenizer = toy()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }}{{ 'a' if m.role == 'user' else eos_token }}{% endfor %}"
    )
    assert shown([{"messages": chat("user", "c", "assistant", "bc")}], tokenizer) == ["c«abc</s>»"]


@pytest.mark.parametrize("prefix", ["normalizer", "metaspace"])
def test_sentencepiece_puts_no_space_between_prompt_and_completion(prefix):
    tokenizer = toy(prefix)
    rows = [{"prompt": "c", "completion": completion} for completion in ("c", " c")]
    assert shown(rows, tokenizer) == ["<s>▁c«c</s>»", "<s>▁c«▁c</s>»"]
    assert tokenizer.tokenize("c") == ["▁", "c"]


def test_the_terminator_is_a_target_where_it_is_also_the_pad_token():
    tokenizer = toy()
    tokenizer(["a", "ccc"], padding=True, truncation=True, max_length=3)  # leaves both set on the backend
    rows = [{"prompt": "a", "completion": "c" * count} for count in (1, 4)]
    assert shown(rows, tokenizer) == ["<s>a«c</s>»", "<s>a«cccc</s>»"]


def test_bos_is_not_doubled_and_is_never_a_target():
    assert shown([{"text": "<s>c"}, {"text": "c"}], toy()) == ["<s>«c</s>»"] * 2


def test_a_changed_eos_ends_completions_and_is_the_terminator():
    tokenizer = small_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|stop|>"})
    assert shown([{"prompt": "one", "completion": " two"}], tokenizer) == ["one« two<|stop|>»"]
    rows = [{"text": "one two"}, {"messages": TWO}]
    assert load(rows, tokenizer).terminators == set(tokenizer.convert_tokens_to_ids(["<|stop|>", "<|im_end|>"]))


def test_a_python_tokenizer_finds_the_same_targets():
    tokenizer = ByT5Tokenizer()
    tokenizer.chat_template = CHATML
    rows = [{"messages": TWO}, {"prompt": "one", "completion": " twé"}]
    assert shown(rows, tokenizer) == [shown(rows)[0], "one« twé</s>»"]


def test_characters_that_take_several_tokens_are_trained_whole():
    tokenizer = small_tokenizer("{% for m in messages %}{{ m.content }}{{ '🛑' }}{% endfor %}")
    assert shown([{"messages": chat("user", "é", "assistant", "👩é")}], tokenizer) == ["é🛑«👩é🛑»"]


def test_targets_are_every_assistant_turn_the_last_or_everything():
    def expected(first, second):
        return chatml("system", "s", "user", "one", "assistant", first, "user", "two", "assistant", second)

    rows = [{"messages": TWO}]
    assert shown(rows) == [expected("«yes", "«no")]
    assert shown(rows, targets="last") == [expected("yes", "«no")]
    assert shown([{"prompt": TWO[:4], "completion": TWO[4:]}]) == [expected("yes", "«no")]
    assert shown(rows, targets="all") == ["<|im_start|>«" + expected("yes", "no")[len("<|im_start|>") : -1] + "»\n"]
    assert shown([{"prompt": "a two", "completion": " yes"}], targets="all") == ["a« two yes<|im_end|>»"]


@pytest.mark.parametrize(("targets", "elsewhere"), [("assistant", 0), ("all", 1)])
@pytest.mark.parametrize("weight", [0, 0.25])
def test_a_messages_weight_falls_on_its_own_tokens(targets, elsewhere, weight):
    messages = [*TWO[:2], TWO[2] | {"weight": weight}, *TWO[3:]]
    (tokens,) = load([{"messages": messages}], TOKENIZER, targets=targets)[0].sequences
    start = len(TOKENIZER.apply_chat_template(TWO[:2], add_generation_prompt=True, return_dict=False))
    size = len(TOKENIZER.encode("yes<|im_end|>"))
    assert tokens.weights[start - 1 : start + size + 1].tolist() == [elsewhere, *[weight] * size, elsewhere]


def test_an_answer_that_repeats_the_question_is_found_in_its_own_turn():
    messages = chat("user", "assistant\nyes", "assistant", "assistant\nyes")
    assert shown([{"messages": messages}]) == [chatml("user", "assistant\nyes", "assistant", "«assistant\nyes")]


def test_a_pair_is_encoded_as_sft_encodes_each_side():
    prompt, sides = TWO[:4], [chat("assistant", "no"), chat("assistant", "two three")]
    pair = shown([{"prompt": prompt, "chosen": sides[0], "rejected": sides[1]}])
    assert pair == shown([{"prompt": prompt, "completion": side} for side in sides])
    assert pair[0].endswith("assistant\n«no<|im_end|>»\n")


def test_a_template_with_no_terminator_gets_eos():
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    tokenizer = small_tokenizer(turns + "{{ 'assistant:' if add_generation_prompt }}")
    assert shown([{"messages": TWO[1:3]}], tokenizer) == ["user: one\n\nassistant:« yes<|im_end|>»"]


def test_a_terminator_that_is_not_a_token_is_reported():
    dataset = load([{"messages": TWO}], small_tokenizer(CHATML.replace("<|im_end|>", "<|done|>")))
    assert dataset.terminators == set()
    assert "model.add_tokens" in dataset.summary()


def test_a_system_prompt_that_moves_is_trained_where_inference_has_it():
    tokenizer = small_tokenizer(
        "{% for m in messages %}{% if m.role == 'user' %}"
        "[{{ messages[0].content ~ ':' if loop.last and messages[0].role == 'system' }}{{ m.content }}]"
        "{% elif m.role == 'assistant' %} {{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    )
    assert shown([{"messages": TWO}], tokenizer) == [
        "[s:one]« yes<|im_end|>»",
        "[one] yes<|im_end|>[s:two]« no<|im_end|>»",
    ]


def test_tools_are_written_as_text_by_a_template_that_can_be_exported():
    messages = [*TWO[:2], call("f", {"a": "é"}), *chat("tool", "two", "tool", "three", "assistant", "yes")]
    rows = [{"messages": messages, "tools": TOOLS}]
    system = 's\n\nYou may call these tools:\n<tools>\n{"type": "function", "function": {"name": "f", "parameters": {}}}\n</tools>'  # noqa: E501
    expected = chatml(
        *("system", system, "user", "one"),
        *("assistant", '«<tool_call>{"name": "f", "arguments": {"a": "é"}}</tool_call>'),
        *("user", "<tool_response>two</tool_response>\n<tool_response>three</tool_response>", "assistant", "«yes"),
    )
    dataset = load(rows, TOKENIZER)
    assert shown(rows) == [expected]
    assert "written as text" in dataset.summary()
    exported = small_tokenizer(dataset.chat_template)
    ids = dataset[0].sequences[0].ids.tolist()
    assert exported.apply_chat_template(messages, tools=TOOLS, return_dict=False) == ids
    assert exported.apply_chat_template(TWO) == TOKENIZER.apply_chat_template(TWO)
    assert load([{"messages": TWO}], TOKENIZER).chat_template is None
    with pytest.raises(InputError, match=r"does not write tools.*model.chat_template"):
        load(rows, TOKENIZER, tool_format="template")


def test_template_options_come_from_the_config_and_then_the_row():
    tokenizer = small_tokenizer("{{ mood }}" + CHATML)
    rows = [{"messages": TWO}, {"messages": TWO, "chat_template_kwargs": {"mood": "own"}}]
    assert [text[:4] for text in shown(rows, tokenizer, template_options={"mood": "all"})] == ["all<", "own<"]
    with pytest.raises(InputError, match=r"template_options.mod does not appear"):
        load(rows, tokenizer, template_options={"mod": 1})


def test_a_row_that_the_template_rejects_is_named_or_counted():
    strict = "{% if messages[1] and messages[1].role == 'user' %}{{ raise_exception('Take turns') }}{% endif %}"
    tokenizer = small_tokenizer(strict + CHATML)
    rows = [{"messages": TWO[1:]}, {"messages": [TWO[1], *TWO[1:]]}]
    with pytest.raises(InputError, match="row 2: the chat template rejects the row: 'Take turns'"):
        load(rows, tokenizer)
    assert "1 dropped: the chat template rejects the row" in load(rows, tokenizer, bad_rows="drop").summary()


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template: give one with model.chat_template"),
        ("{% for %}", "not valid Jinja"),
        ("nothing", "cannot write a question and its answer"),
        (CHATML.replace("in messages", "in messages if m.role != 'system'"), "leaves out a system message"),
    ],
)
def test_a_template_that_cannot_write_the_row_is_refused(template, message):
    with pytest.raises(InputError, match=message):
        load([{"messages": TWO}], small_tokenizer(template))


def test_what_is_left_out_of_a_conversation_is_reported():
    rows = [
        {"messages": TWO[:4]},
        {"messages": TWO[2:]},
        {"messages": [TWO[1], TWO[2] | {"reasoning_content": "hidden"}]},
        {"messages": TWO[:2]},
    ]
    changes = [(action, reason) for _, action, reason in load(rows, TOKENIZER).changes()]
    assert [action for action, _ in changes] == ["note", "note", "note", "skipped"]
    words = ["after the last", "opens the conversation", "reasoning", "no token"]
    for (_, reason), word in zip(changes, words, strict=True):
        assert word in reason
