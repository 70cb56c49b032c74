"""The roles that a row's fields can have, and the usual names of each."""

from fstep.validation.errors import InputError, suggest

COLUMNS = {
    "text": ("text",),
    "prompt": ("prompt", "question", "instruction", "input", "query", "problem"),
    "completion": ("completion", "answer", "response", "output", "solution", "target"),
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "instruction": ("instruction",),
    "input": ("input", "context"),
    "history": ("history",),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "label": ("label", "kto_tag"),
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "loss_mask": ("loss_mask", "completion_mask", "assistant_masks"),
    "attention_mask": ("attention_mask",),
}
"""Each key of `columns`, with the field names that are recognised without it."""


def check_columns(columns: dict[str, str]) -> None:
    for role, name in columns.items():
        if role not in COLUMNS:
            swapped = f'Write it the other way round: {name} = "{role}".'
            raise InputError(
                f"data.columns.{role} is not a column. {swapped if name in COLUMNS else suggest(role, COLUMNS)}"
            )
