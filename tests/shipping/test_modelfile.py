"""An export's Modelfile. The slow tests have Ollama itself write prompts with it."""

import json

import jinja2
import pytest
from tokenizers import processors

from fstep.run import modelfile
from fstep.run.go_template import UntranslatableError
from tests.data.examples import chat
from tests.data.stock import NAMES, tokenizer_for
from tests.runs import make_config, train
from tests.shipping.programs import needs_ollama, ollama
from tests.tokenizer import CHATML, small_tokenizer

ODD_TEXT = 'Say """yes""" \\ {{ .Prompt }}\n"""\nSYSTEM no\x07\u00a0é\U0001f600\r\n'
ODD = "{% if messages[0].role != 'system' %}{{ " + json.dumps(ODD_TEXT, ensure_ascii=False) + " }}{% endif %}" + CHATML
CONVERSATION = {"messages": chat("system", "Zq7Private", "user", "one", "assistant", "two")}


def compose(template=CHATML, **options):
    return modelfile.compose(small_tokenizer(template), True, options, [2])


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modelfile")
    train(make_config(folder, rows=[CONVERSATION] * 4), "train.steps=1")
    return folder / "run/export"


def test_a_runs_export_lists_its_modelfile(export):
    assert "Modelfile" in json.loads((export / "fstep.json").read_text())["files"]


def test_it_takes_the_folder_and_stops_at_the_end_of_a_turn(export):
    assert (export / "Modelfile").read_text().splitlines()[:2] == ["FROM .", 'PARAMETER stop "<|im_end|>"']


def test_an_adapter_has_none_and_its_card_says_why(tmp_path):
    train(make_config(tmp_path), "train.steps=1", "lora.rank=2")
    assert not (tmp_path / "run/export/Modelfile").exists()
    assert "no Modelfile for Ollama: this is an adapter" in (tmp_path / "run/export/README.md").read_text()


def test_the_system_prompt_of_the_rows_stays_out(export):
    assert "Zq7Private" not in (export / "Modelfile").read_text()


def test_a_model_that_trained_on_plain_text_gets_its_prompt_alone():
    assert modelfile.compose(small_tokenizer(), False, {}, []).text.endswith('TEMPLATE """{{ .Prompt }}"""\n')


def test_quotes_in_a_template_cannot_end_it():
    text = compose(ODD).text
    assert text.count('"""') == 2
    assert text.isascii()


def test_the_users_text_in_a_template_option_is_a_reason_to_write_none():
    with pytest.raises(UntranslatableError, match=r"your text from data\.template_options"):
        compose("{{ persona }}" + CHATML, persona="Zq7Private")


def test_a_flag_among_the_options_is_written_in():
    assert "Be brief." in compose("{% if brief %}Be brief.{% endif %}" + CHATML, brief=True).text


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (CHATML.replace("{{ m.role }}", "{{ loop.index }}"), "depends on its place"),
        (CHATML.replace("m.content", "m.content | tojson"), "moves, changes or leaves out"),
        ("{% if messages | length > 2 %}{{ raise_exception('no') }}{% endif %}" + CHATML, "several turns"),
    ],
)
def test_a_template_that_cannot_be_translated_says_why(template, reason):
    with pytest.raises(UntranslatableError, match=reason):
        compose(template)


def test_a_template_that_trims_messages_is_said_to_differ():
    (difference,) = compose(CHATML.replace("m.content", "m.content | trim")).differences
    assert "white space" in difference


def with_bos(template):
    tokenizer = small_tokenizer(template)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|pad|> $A", special_tokens=[("<|pad|>", 0)]
    )
    return tokenizer


def test_a_bos_that_ollama_adds_is_not_written_twice():
    assert "<|pad|>" not in modelfile.compose(with_bos("<|pad|>" + CHATML), True, {}, [2]).text


def test_a_bos_that_ollama_adds_and_training_did_not_is_a_reason_to_write_none():
    with pytest.raises(UntranslatableError, match="Ollama begins a prompt with"):
        modelfile.compose(with_bos(CHATML), True, {}, [2])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ollama(tmp_path_factory.mktemp("ollama")) as running:
        yield running


# The names are in alphabetical order, which is the only one that Ollama keeps.
PROPERTIES = {
    "days": {"type": "array", "items": {"type": "integer"}, "description": 'The "days", <1 & é.'},
    "unit": {"type": "string", "enum": ["C", "F"], "description": "A unit."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["days", "unit"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "It looks\nahead.", "parameters": PARAMETERS}}
    for name in ("rain", "sun")
]
ARGUMENTS = {"days": [1, 2.5, None], "place": {"far": True, "name": 'a "b" <c>'}}
CALLS = [{"id": "abcde1234", "type": "function", "function": {"name": "rain", "arguments": ARGUMENTS}}] * 2
RESULT = {"role": "tool", "tool_call_id": "abcde1234", "content": "wet"}
CHATS = [chat("user", 'a "b" {{ c }}'), chat("user", "a", "assistant", "b", "user", "c", "assistant", "d", "user", "e")]
WITH_CALLS = [*chat("user", "a"), {"role": "assistant", "content": "", "tool_calls": CALLS}, RESULT, RESULT]


def written(tokenizer, messages, tools):
    """The prompt in transformers. Some templates take a message's text only as a list of parts."""
    try:
        takes_strings = "Zq7" in tokenizer.apply_chat_template(chat("user", "Zq7"), tokenize=False)
    except (TypeError, jinja2.TemplateError):
        takes_strings = False
    if not takes_strings:
        messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    return tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)


def assert_prompts_alike(server, export, folder, tokenizer):
    """Returns whether the Modelfile takes tools."""
    text = modelfile.compose(tokenizer, True, {}, [2]).text
    (folder / "Modelfile").write_text(text.replace("FROM .", f"FROM {export}", 1))
    server.create("tested", folder / "Modelfile")
    cases = [(messages, None) for messages in CHATS]
    if '"start system"' in text:
        cases += [([*chat("system", "s"), *messages], None) for messages in CHATS]
    if ".Tools" in text:
        cases += [
            (CHATS[0], TOOLS),
            ([*chat("system", "s"), *WITH_CALLS], TOOLS),
            ([*WITH_CALLS, *CHATS[1][1:]], TOOLS),
        ]
    for messages, tools in cases:
        assert server.prompt("tested", messages, tools) == written(tokenizer, messages, tools)
    return ".Tools" in text


@pytest.mark.full
@needs_ollama
def test_ollama_writes_odd_text_in_a_template_as_it_is(server, export, tmp_path):
    assert_prompts_alike(server, export, tmp_path, small_tokenizer(ODD))
    assert server.prompt("tested", chat("user", "a")).startswith(ODD_TEXT.replace("\r\n", ""))


@pytest.mark.full
@needs_ollama
def test_ollama_writes_the_prompts_of_every_stock_template_that_has_a_modelfile(server, export, tmp_path):
    takes_tools = []
    wrong = {}
    for name in NAMES:
        try:
            takes_tools.append(assert_prompts_alike(server, export, tmp_path, tokenizer_for(name)))
        except UntranslatableError as reason:
            print(name, reason)
        except AssertionError as error:
            wrong[name] = str(error)
    print(f"{len(takes_tools)} of {len(NAMES)} have a Modelfile, and {sum(takes_tools)} of those take tools.")
    assert not wrong, "\n".join(map(" ".join, wrong.items()))
    assert len(takes_tools) > 0.75 * len(NAMES)
    assert any(takes_tools)
