"""An export's Modelfile, with which Ollama prompts the model as training did.

An export may be shared, so the Modelfile holds no text but the chat template's and the tokenizer's.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fstep.data.config import DataConfig
from fstep.data.encode.template import DATE, Template, with_date
from fstep.data.encode.tokenizer import Tokenizer
from fstep.errors import InputError
from fstep.models.model import Model
from fstep.run.folder import is_adapter
from fstep.run.go_template import Translation, UntranslatableError, translate
from fstep.storage import owned

FILE = "Modelfile"
_FROM_FOLDER = "FROM .\n"
# Ollama's own import of a folder splits text by a default rule, unless it knows the tokenizer. SmolLM2's is not known.
_REMARK = (
    "The Modelfile has Ollama write prompts as this export's template does.\n"
    "Use it with a GGUF file (fstep export --gguf), since Ollama's own import may give them other tokens."
)


def add(path: Path, model: Model, chat: bool | None, options: Mapping[str, Any], stop_tokens: Iterable[int]) -> str:
    """Write the Modelfile of the export in `path`. Returns a remark on it, or on why there is none.

    Args:
        path: The export.
        model: The model that was exported.
        chat: Whether it trained through its chat template, if that is known.
        options: The template's options in training.
        stop_tokens: Those that were trained, beside the model's own.
    """
    try:
        _check_kind(path, model)
        text, differences = compose(model.tokenizer, chat, options, model.info.stop_ids | {*stop_tokens})
    except UntranslatableError as reason:
        return f"There is no Modelfile for Ollama: {reason}."
    owned.write_file(path, FILE, text.encode())
    return "\n".join([_REMARK, *differences])


def point_to(path: Path, gguf: str) -> None:
    """Make the export's Modelfile, if it has one, take its weights from the file named `gguf`."""
    if (path / FILE).is_file():
        rest = (path / FILE).read_bytes().decode().removeprefix(_FROM_FOLDER)
        owned.write_file(path, FILE, f"FROM ./{gguf}\n{rest}".encode())


def _check_kind(path: Path, model: Model) -> None:
    if model.info.head == "reward":
        raise UntranslatableError("a reward model writes no text")
    if is_adapter(path):
        raise UntranslatableError("this is an adapter. fstep export --merge writes a whole model, which has one")
    if model.capabilities.vision:
        raise UntranslatableError("Ollama puts pictures into a prompt in its own way")


def compose(tokenizer: Any, chat: bool | None, options: Mapping[str, Any], stop_tokens: Iterable[int]) -> Translation:
    """Compose a Modelfile. Returns its text, and where it prompts otherwise than training did."""
    uses_template = bool(tokenizer.chat_template) if chat is None else chat
    template = _translated(tokenizer, options) if uses_template else Translation("{{ .Prompt }}", [])
    stops = dict.fromkeys(tokenizer.decode([token]) for token in sorted(stop_tokens) if token < len(tokenizer))
    lines = [
        *(f"PARAMETER stop {_quoted(stop)}" for stop in stops if stop),
        "# Ollama's default penalizes repeated tokens, which training never did.",
        "PARAMETER repeat_penalty 1",
        f'TEMPLATE """{template.text}"""',
    ]
    return Translation(_FROM_FOLDER + "\n".join(lines) + "\n", template.differences)


def _translated(tokenizer: Any, options: Mapping[str, Any]) -> Translation:
    for name, value in options.items():
        is_in_template = isinstance(value, str) and value in str(tokenizer.chat_template)
        if not (name == DATE or is_in_template or isinstance(value, int | float | None)):
            raise UntranslatableError("it would hold your text from data.template_options, and an export may be shared")
    wrapped = Tokenizer(tokenizer)
    try:
        dated = with_date(DataConfig(path="-", template_options=dict(options)), tokenizer)
        return translate(Template(wrapped, dated.template_options), tokenizer.decode(wrapped.bos))
    except InputError:  # a run on plain text or on tokens never tried its template
        raise UntranslatableError("the chat template cannot write a question and its answer") from None


def _quoted(stop: str) -> str:
    """Quote a value for a Modelfile, which has no escapes."""
    if '"""' in stop or not stop.replace("\n", "").replace("\t", "").isprintable():
        raise UntranslatableError("a stop token has characters that a Modelfile cannot hold")
    return f'"""{stop}"""' if '"' in stop else f'"{stop}"'
