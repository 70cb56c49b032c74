"""The preambles in a Jinja without Python's `dict`, as llama.cpp's is."""

import jinja2
import pytest
from transformers import AutoTokenizer

from fstep.data.encode.template import with_preamble
from tests.remote import edit_json
from tests.runs import fstep, make_config, train
from tests.tokenizer import small_tokenizer

CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
MESSAGES = [
    {"role": "user", "content": "Cold?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "4 C"},
]
OF_PARTS = "{% for m in messages %}{{ m.role }}:{{ m.content[0].text }}{{ m.tool_calls or '' }};{% endfor %}"


@pytest.mark.parametrize("calls", [False, True])
def test_a_preamble_writes_the_same_without_dict(calls):
    template, texts = with_preamble(OF_PARTS, definitions=True, calls=calls, parts=True), []
    for missing in ((), ("dict",)):
        environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
        environment.globals = {name: value for name, value in environment.globals.items() if name not in missing}
        texts.append(environment.from_string(template).render(messages=MESSAGES, tools=TOOLS))
    assert texts[0] == texts[1]
    assert all(text in texts[0] for text in ("<tools>", "Cold?", "Oslo", "4 C"))


def test_a_released_runs_template_is_exported_with_todays_preamble(tmp_path):
    train(make_config(tmp_path), "train.steps=1")
    today = with_preamble(small_tokenizer().chat_template, definitions=True)
    start, end = today.index("  {%- if dict is defined"), today.index("  {%- set tools = none")
    released = "  {%- set messages = [dict(messages[0], content=fstep.text)] + messages[1:] -%}\n"
    edit_json(tmp_path / "run/prompting.json", chat_template=today[:start] + released + today[end:])
    assert fstep("export", tmp_path / "run", tmp_path / "out") == 0
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == today
