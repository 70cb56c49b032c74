"""Adding a GGUF file to an export, and checking it in llama.cpp as the export was checked in transformers."""

import shlex
import tempfile
from pathlib import Path
from typing import Any

import torch

from fstep.data.encode.tokenizer import shared_length
from fstep.errors import InputError
from fstep.hf.pretrained import open_pretrained
from fstep.models import exporting
from fstep.run import card, modelfile
from fstep.run.console import note
from fstep.run.publishing import KEPT_TOLERANCE, PARAGRAPH, Evidence
from fstep.shipping import llama_cpp
from fstep.shipping.llama_cpp import LlamaCpp, Server
from fstep.storage import files, owned

_CONVERSATION = [
    {"role": "user", "content": "What do 3 tickets cost?"},
    {"role": "assistant", "content": "They cost 27 euros."},
    {"role": "user", "content": "And one?"},
]
_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"
"""What a token decodes to if it has some of a character's bytes. llama-server cannot score such a token."""
Remarks = list[tuple[str, str]]
"""Each with its label. They go on the card, so they quote no row and no error."""


def add(path: Path, programs: LlamaCpp, evidence: Evidence, trust: bool) -> None:
    """Add a GGUF file to the whole model in `path`, point its Modelfile at that, and put the check on its card.

    If the conversion fails or is interrupted, the export is removed.
    """
    file = path / f"model-{programs.type}.gguf"
    try:
        _write(path, file, programs)
    except BaseException:
        owned.clear(path)  # the same command then finds its folder empty again
        raise
    modelfile.point_to(path, file.name)
    note("gguf", f"{file}, {file.stat().st_size / 1e6:,.0f} MB")
    remarks = _check(path, file, programs, evidence, trust)
    for label, text in remarks:
        note(label, text)
    introduction = f"`{file.name}` is this model, converted by llama.cpp."
    card.add_section(path, "GGUF", [introduction, *(text for _, text in remarks)])
    commands = [["llama-server", "-m", str(file)]]
    if (path / modelfile.FILE).is_file():
        commands.append(["ollama", "create", "NAME", "-f", str(path / modelfile.FILE)])
    note("try", "\n".join(map(shlex.join, commands)))


def _write(path: Path, file: Path, programs: LlamaCpp) -> None:
    """Convert beside the export, so that only a finished file enters it."""
    beside = path.resolve().parent
    try:
        with files.writing(file), tempfile.TemporaryDirectory(prefix=".gguf-", dir=beside) as scratch:
            converted = programs.convert(path, Path(scratch))
            files.flush(converted)
            converted.rename(file)
    except InputError as error:
        raise InputError(f"{error}\nNo export is left in {path}. Mend that, or leave out --gguf.") from None
    owned.describe(path, files=owned.description(path)["files"] | {file.name: files.digest(file)})


def _check(path: Path, file: Path, programs: LlamaCpp, evidence: Evidence, trust: bool) -> Remarks:
    if programs.server is None:
        note("warning", f"The check needs llama-server. {llama_cpp.BUILD}")
        return [("check", "The GGUF file was not checked.")]
    tokenizer = open_pretrained(str(path), "the export", trust=trust).tokenizer
    context = max(map(len, evidence.sequences)) + 256  # the server stops short of a full context
    try:
        with llama_cpp.serving(programs.server, file, context) as server:
            return [
                *_compare_tokens(server, tokenizer, evidence.sequences),
                *_compare_prompts(server, tokenizer, owned.description(path)),
                *_compare_outputs(server, tokenizer, evidence),
            ]
    except InputError as error:
        note("warning", str(error))
        return [("check", "The GGUF file could not be checked. Try it in llama.cpp before you rely on it.")]


def _compare_tokens(server: Server, tokenizer: Any, sequences: exporting.Ids) -> Remarks:
    texts = [PARAGRAPH, *(tokenizer.decode(ids) for ids in sequences)]
    differing = sum(server.tokens(text) != tokenizer.encode(text) for text in texts)
    if differing:
        return [("warning", f"llama.cpp splits {differing} of {len(texts)} texts into other tokens than training did.")]
    return [("check", f"llama.cpp splits {len(texts)} texts into the same tokens as training did.")]


def _compare_prompts(server: Server, tokenizer: Any, description: dict[str, Any]) -> Remarks:
    if description.get("chat") is False or not tokenizer.chat_template:
        return []
    options = description.get("template_options", {})
    try:
        text = tokenizer.apply_chat_template(_CONVERSATION, add_generation_prompt=True, tokenize=False, **options)
    except Exception:  # a template is a program, and can refuse these messages in any way
        return [("check", "Its prompts were not compared, since the chat template refuses a short conversation.")]
    expected = tokenizer.encode(text, add_special_tokens=False)
    served = server.prompt(_CONVERSATION, options)
    if served != expected:
        counts = f"{len(served)} tokens where training had {len(expected)}"
        return [("warning", f"llama-server prompts with {counts}, and {shared_length(served, expected)} begin alike.")]
    return [("check", f"llama-server prompts a conversation with the same {len(expected)} tokens.")]


def _compare_outputs(server: Server, tokenizer: Any, evidence: Evidence) -> Remarks:
    # These are in the order of the evidence's outputs, where a picture's come last and so are left out.
    targets = [(ids[:end], ids[end]) for ids in evidence.sequences for end in range(1, len(ids))]
    scored = [
        index for index, (_, token) in enumerate(targets) if _PART_OF_A_CHARACTER not in tokenizer.decode([token])
    ]
    served = torch.tensor([server.logprob(*targets[index]) for index in scored], dtype=torch.float64)
    if not served.isfinite().all():
        return [("warning", "In llama.cpp, the GGUF file's outputs are not finite. It is of no use.")]
    start = None
    if evidence.start is not None and evidence.start.shape == evidence.trained.shape:
        start = evidence.start[scored]
    comparison = exporting.compare(start, evidence.trained[scored], served)
    what = f"the log-probabilities of {comparison.outputs} tokens"
    distance = f"{comparison.distance:.2g}"
    if comparison.kept is None or comparison.change is None:
        return [("check", f"In llama.cpp, {what} lie {distance} from the trained ones (RMS).")]
    report = (
        f"In llama.cpp, the GGUF file keeps {comparison.kept:.0%} of what training changed.\n"
        f"Training moved {what} by {comparison.change:.2g}, and the file's lie {distance} from them (RMS)."
    )
    remedy = "If a wider type does no better, such as F16, llama.cpp computes this model differently."
    if comparison.distance > comparison.change:  # the share is then mostly noise
        return [("check", report), ("warning", f"The file moves the outputs further than training did. {remedy}")]
    if not KEPT_TOLERANCE[0] <= comparison.kept <= KEPT_TOLERANCE[1]:
        return [("check", report), ("warning", f"The file is not the model that was evaluated. {remedy}")]
    return [("check", report)]
