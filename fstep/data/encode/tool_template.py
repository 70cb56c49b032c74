"""Jinja preambles that let a chat template take what it cannot write itself, such as tools.

They are part of the template, not of the encoder, so that the exported model is prompted as it was trained. They must
also run in llama.cpp's Jinja, which has no `dict`, and in which a namespace is a message like any other.
"""

_FIRST = """\
  {%- if dict is defined -%}{%- set fstep.first = dict(messages[0], content=fstep.text) -%}
  {%- else -%}{%- set fstep.first = {"role": messages[0].role, "content": fstep.text} -%}{%- endif -%}
  {%- set messages = [fstep.first] + messages[1:] -%}
"""

_WITH_PARTS = """\
  {%- if dict is defined -%}{%- set copy = dict(message, content=parts) -%}{%- else -%}
    {%- set copy = namespace(role=message.role, content=parts) -%}
    {%- if message.name -%}{%- set copy.name = message.name -%}{%- endif -%}
    {%- if message.tool_calls -%}{%- set copy.tool_calls = message.tool_calls -%}{%- endif -%}
    {%- if message.tool_call_id -%}{%- set copy.tool_call_id = message.tool_call_id -%}{%- endif -%}
    {%- if message.reasoning_content -%}{%- set copy.reasoning_content = message.reasoning_content -%}{%- endif -%}
  {%- endif -%}
  {%- set fstep.messages = fstep.messages + [copy] -%}
"""

# What runs and exports of conventions 1 hold in their place. In transformers both write the same text.
_EARLIER = {
    "  {%- set messages = [dict(messages[0], content=fstep.text)] + messages[1:] -%}\n": _FIRST,
    "  {%- set fstep.messages = fstep.messages + [dict(message, content=parts)] -%}\n": _WITH_PARTS,
}

_DEFINITIONS = """
{%- if tools -%}
  {%- set fstep = namespace(text="You may call these tools:\\n<tools>\\n") -%}
  {%- for tool in tools -%}{%- set fstep.text = fstep.text ~ (tool | tojson) ~ "\\n" -%}{%- endfor -%}
  {%- set fstep.text = fstep.text ~ "</tools>" -%}
  {%- if messages[0].role == "system" -%}
    {%- set fstep.text = messages[0].content ~ "\\n\\n" ~ fstep.text -%}
  {%- else -%}
    {%- set fstep.text = fstep.text ~ "\\n\\n" ~ messages[0].content -%}
  {%- endif -%}
<first>
  {%- set tools = none -%}
{%- endif -%}
""".replace("<first>\n", _FIRST)

_CALLS = """
{%- set fstep = namespace(messages=[], text="") -%}
{%- for message in messages -%}
  {%- if message.tool_calls -%}
    {%- set fstep.text = message.content or "" -%}
    {%- for call in message.tool_calls -%}
      {%- set body = {"name": call.function.name, "arguments": call.function.arguments} | tojson -%}
      {%- set fstep.text = fstep.text ~ ("\\n" if fstep.text else "") ~ "<tool_call>" ~ body ~ "</tool_call>" -%}
    {%- endfor -%}
    {%- set fstep.messages = fstep.messages + [{"role": "assistant", "content": fstep.text}] -%}
  {%- elif message.role == "tool" -%}
    {%- set fstep.text = "<tool_response>" ~ message.content ~ "</tool_response>" -%}
    {%- if not loop.first and loop.previtem.role == "tool" -%}
      {%- set fstep.text = fstep.messages[-1].content ~ "\\n" ~ fstep.text -%}
      {%- set fstep.messages = fstep.messages[:-1] -%}
    {%- endif -%}
    {%- set fstep.messages = fstep.messages + [{"role": "user", "content": fstep.text}] -%}
  {%- else -%}
    {%- set fstep.messages = fstep.messages + [message] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = fstep.messages -%}
"""

# For a template that takes content only as a list of typed parts.
_PARTS = """
{%- set fstep = namespace(messages=[]) -%}
{%- for message in messages -%}
  {%- set parts = [{"type": "text", "text": message.content}] if message.content is string else message.content -%}
<with parts>
{%- endfor -%}
{%- set messages = fstep.messages -%}
""".replace("<with parts>\n", _WITH_PARTS)


def with_preamble(template: str, *, definitions: bool = False, calls: bool = False, parts: bool = False) -> str:
    """`template`, made to write tool definitions or calls and results as text, or to take strings as parts."""
    steps = [_DEFINITIONS] * definitions + [_CALLS] * calls + [_PARTS] * parts
    # The last tag must not swallow white space that the template begins with.
    return "".join(step.strip() for step in steps).removesuffix("-%}") + "%}\n" + template if steps else template


def upgraded(template: str) -> str:
    """`template` with today's preambles in place of earlier ones."""
    for earlier, today in _EARLIER.items():
        template = template.replace(earlier, today)
    return template
