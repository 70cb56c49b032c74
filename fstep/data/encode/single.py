"""One row to its tokens, outside any data set, by the encoder that training uses."""

import functools
from pathlib import Path
from typing import Any

from fstep.data.encode import picture_rows
from fstep.data.encode.encoder import Encoder
from fstep.data.encode.row_forms import Forms
from fstep.data.example import Tokens
from fstep.data.pictures.picture import read_picture
from fstep.data.pictures.processor import Processor
from fstep.data.read.rows import RowError


def encode_row(encoder: Encoder, row: dict[str, Any]) -> Tokens:
    """Its last sequence, without targets. A bad row raises a `RowError`."""
    forms, read = Forms([encoder.kind], {}, False), functools.partial(read_picture, folder=Path.cwd())
    seeing = row.get("images") and Processor.of(encoder.tokenizer.source)
    (outcome,) = encoder.encode([(picture_rows.parse(forms, row, read) if seeing else forms.parse(row)).content])
    if outcome.error or not outcome.examples:
        raise outcome.error or RowError(outcome.change[1] if outcome.length and outcome.change else "it is empty")
    last = outcome.examples[-1][-1]
    return Tokens(last.ids, [0] * len(last.ids), last.media)
