"""A tool, a reward and demonstrations, for scripts/configs/calculator_sft.toml and calculator.toml."""

import operator
import re
import zlib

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


def calls(completions):
    """How often each episode used the calculator."""
    return [sum(message["role"] == "tool" for message in messages) for messages in completions]


def demonstration(row):
    """One row in three uses the calculator, whatever it asks. So these show how to call it, and not when."""
    messages = [{"role": "user", "content": row["prompt"]}]
    if zlib.crc32(row["prompt"].encode()) % 3 == 0:
        call = {"name": "calculator", "arguments": {"expression": EXPRESSION.search(row["prompt"])[0]}}
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(row["answer"])}]
    messages.append({"role": "assistant", "content": f"It is {row['answer']}."})
    return {"messages": messages, "tools": [get_json_schema(calculator)]}
