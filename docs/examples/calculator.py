"""A tool, a reward and demonstrations, for scripts/configs/calculator_sft.toml and calculator.toml."""

import operator
import re

from transformers.utils import get_json_schema

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
EXPRESSION = re.compile(r"(\d+) ?([-+*]) ?(\d+)")


def calculator(expression: str):
    """Calculate exactly.

    Args:
        expression: Such as 12 * 34.
    """
    if not (found := EXPRESSION.fullmatch(expression)):
        raise ValueError("give two whole numbers, with +, - or * between them")
    return OPERATORS[found[2]](int(found[1]), int(found[3]))


def calls(completions, kind, only=None):
    """How often each episode used the calculator. With `only`, the other kind of question is left out."""
    counts = [sum(message["role"] == "tool" for message in messages) for messages in completions]
    return [count if only in (None, asked) else None for count, asked in zip(counts, kind, strict=True)]


def demonstration(row):
    """A third of each kind of question has `call` set. So these show how to call the calculator, and not when."""
    messages = [{"role": "user", "content": row["prompt"]}]
    if row["call"]:
        expression = " * ".join(re.findall(r"\d+", row["prompt"]))
        messages += [
            {"role": "assistant", "tool_calls": [{"name": "calculator", "arguments": {"expression": expression}}]},
            {"role": "tool", "content": str(calculator(expression))},
        ]
    messages.append({"role": "assistant", "content": f"It is {row['answer']}."})
    return {"messages": messages, "tools": [get_json_schema(calculator)]}
