"""A model's own processor, which makes a picture's tokens and pixels. It is opened at the first picture."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import attrs

from fstep.data.example import Example, Tokens
from fstep.data.pictures import Media, Picture, drawn, pillow
from fstep.data.read.rows import RowError
from fstep.errors import InputError, out_of_host_memory, suggest

_ATTRIBUTE = "fstep_processor"
_MOST_SIZES = 4096
_BYTES_AHEAD = 2**30
_NOT_OPTIONS = {
    "return_tensors",
    "device",
    "data_format",
    "input_data_format",
    "image_processor_type",
    "image_seq_length",
}


class Expansion(NamedTuple):
    """What the processor writes in place of one picture."""

    text: str
    ids: list[int]
    """From its first special token to its last. White space around them may merge with the row's own."""


@attrs.frozen(eq=False)
class Processed:
    """What the model takes for some pictures, beside the tokens."""

    ids: list[int]
    by_token: dict[str, Any]
    """Tensors with an entry for each of `ids`, such as the tokens' types."""
    pixels: dict[str, Any]
    """The rest: pixel values, grids and masks."""


@attrs.define(eq=False, slots=False)
class Processor:
    """Makes pictures' tokens and pixels with the transformers processor of the model `name`."""

    name: str
    loading: Mapping[str, Any]
    """The arguments of `from_pretrained`."""
    digests: Callable[[], list[str]]
    """Gives the digests of its files."""
    options: Mapping[str, Any] = attrs.field(factory=dict)
    template: Any = None
    """A chat template in place of its own."""
    refusal: str = ""
    """Why its model takes no pictures here, if its config says so."""
    _expansions: dict[tuple[int, int], Expansion] = attrs.field(factory=dict, init=False)
    _in_use: WeakValueDictionary[bytes, Processed] = attrs.field(factory=WeakValueDictionary, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Processor, (self.name, self.loading, self.digests, self.options, self.template, self.refusal)

    def give_to(self, tokenizer: Any) -> None:
        """Attach it to the model's tokenizer, so that whatever reads rows can read pictures."""
        setattr(tokenizer, _ATTRIBUTE, self)

    @staticmethod
    def of(tokenizer: Any) -> "Processor | None":
        processor: Processor | None = vars(tokenizer).get(_ATTRIBUTE)
        return processor

    @property
    def identity(self) -> object:
        return self.digests(), self.options

    @functools.cached_property
    def source(self) -> Any:
        """The transformers processor, with the options."""
        processor = open_processor(self.name, **self.loading)
        if for_processor := own_options(processor, self.options):
            processor = open_processor(self.name, **self.loading, **for_processor)
        if for_images := {key: value for key, value in self.options.items() if key not in for_processor}:
            processor.image_processor = _with_options(processor, for_images)
        processor.chat_template = self.template or processor.chat_template or processor.tokenizer.chat_template
        return processor

    @property
    def token(self) -> str:
        """What the chat template writes for a picture."""
        return str(getattr(self.source, "image_placeholder_token", self.source.image_token))

    @functools.cached_property
    def _frame(self) -> tuple[str, str]:
        """The tokens that the template writes around `token`, without which some processors refuse it."""
        start, end = (str(getattr(self.source, f"image_{side}_token", "")) for side in ("start", "end"))
        framed = start and self.source.chat_template and start + self.token + end in sample_text(self.source, 1)
        return (start, end) if framed else ("", "")

    def expansion(self, picture: Picture) -> Expansion:
        """A picture's tokens. They are kept by its size, from which they follow; `check` would notice if not."""
        size = picture.width, picture.height
        if size not in self._expansions:
            if len(self._expansions) > _MOST_SIZES:
                self._expansions.clear()
            self._expansions[size] = self._expand(picture)
        return self._expansions[size]

    def _expand(self, picture: Picture) -> Expansion:
        which = f"{picture.name} is {picture.width} x {picture.height}"
        try:
            inputs = self._call([picture], self.token.join(self._frame), offsets=True)
        except InputError:
            raise
        except (ValueError, RuntimeError, ArithmeticError, MemoryError) as error:
            if out_of_host_memory(error):  # dropping the row would make the data depend on the machine
                advice = "Remove its row, or ask for a smaller size with model.processor."
                raise InputError(f"{which}, and the model's processor runs out of memory on it. {advice}") from None
            raise RowError("the model's processor refuses a picture", f"{which}: {error}") from None
        tokenizer = self.source.tokenizer
        if offsets := inputs.get("text_replacement_offsets"):
            text = offsets[0][0]["replacement"]
        else:
            text = tokenizer.decode(inputs["input_ids"][0]).removeprefix(self._frame[0]).removesuffix(self._frame[1])
        ids = tokenizer.encode(text, add_special_tokens=False)
        special = tokenizer.added_tokens_decoder
        marks = [at for at, token in enumerate(ids) if token in special and special[token].content.strip()]
        if not marks:
            raise RowError("the model's processor refuses a picture", f"{which}, for which it writes no tokens")
        return Expansion(text, ids[marks[0] : marks[-1] + 1])

    def process(self, picture: Picture) -> Processed:
        """Make a picture's tokens and pixels. While anyone holds the result, it is not made again."""
        if (processed := self._in_use.get(picture.digest)) is None:
            processed = self._in_use[picture.digest] = self._processed([picture])
        return processed

    def ahead(self, examples: Iterable[Example]) -> list[Processed]:
        """Process their pictures before they are needed, as many as fit in a gigabyte."""
        processed: dict[bytes, Processed] = {}
        size = 0
        for _, _, picture in (media for example in examples for tokens in example.sequences for media in tokens.media):
            if size < _BYTES_AHEAD and picture.digest not in processed:
                processed[picture.digest] = self.process(picture)
                size += sum(getattr(values, "nbytes", 0) for values in processed[picture.digest].pixels.values())
        return list(processed.values())

    def inputs(self, tokens: Tokens) -> dict[str, Any]:
        """All that the model's own forward takes for one sequence, beside its ids."""
        pictures = [media.picture for media in tokens.media]
        whole = self.process(pictures[0]) if len(pictures) == 1 else self._processed(pictures)
        positions = [at for start, end, _ in tokens.media for at in range(start, end)]
        self.check(whole.ids, tokens.ids[positions].tolist())
        by_token = {name: values.new_zeros(1, len(tokens)) for name, values in whole.by_token.items()}
        for name, values in by_token.items():
            values[0, positions] = whole.by_token[name]
        return by_token | whole.pixels

    def check(self, made: list[int], ids: list[int]) -> None:
        """Refuse a sequence whose `ids` for some pictures are not the tokens that this processor `made` for them."""
        if made != ids:
            raise InputError(
                f"The processor of {self.name} gives a picture other tokens than its example has. Make the examples "
                "with this model's tokenizer. Models that share examples, as a teacher does, need equal processors."
            )

    def locate(self, ids: list[int], pictures: Sequence[Picture]) -> tuple[Media, ...]:
        """Find `pictures` in `ids`, in order, up to the first that is not there."""
        media: list[Media] = []
        for picture in pictures:
            wanted = self.expansion(picture).ids
            rest = range(media[-1].end if media else 0, len(ids))
            starts = (at for at in rest if ids[at] == wanted[0] and ids[at : at + len(wanted)] == wanted)
            if (start := next(starts, None)) is None:
                break
            media.append(Media(start, start + len(wanted), picture))
        return tuple(media)

    def expanded(self, text: str, pictures: Sequence[Picture]) -> str:
        """Put each picture's expansion in `text`, which has `token` once for each."""
        first, *rest = text.split(self.token)
        return first + "".join(self.expansion(shown).text + after for shown, after in zip(pictures, rest, strict=True))

    @functools.cached_property
    def sample(self) -> Tokens:
        """A conversation about a drawn picture, on which a model is probed and an export checked.

        Pictures are processed one by one here, so it is first seen that the processor makes the same of them together.
        If it does, the conversation shows the picture twice. Otherwise it has one, and no row may have more.
        """
        if self.refusal:
            raise InputError(f"{self.name} takes no pictures here: {self.refusal}. Use another model, or text alone.")
        cause: Exception | None = None
        self.source  # noqa: B018 - its own errors are clear
        for count in (2, 1):
            try:
                return self._checked_sample(count)
            except Exception as error:  # a processor is a program, and can fail in any way
                cause = error
        raise InputError(f"fstep cannot give pictures to {self.name}, for its processor: {cause!r:.200}") from cause

    def _checked_sample(self, count: int) -> Tokens:
        import torch

        pictures = [drawn()] * count
        text = sample_text(self.source, count)
        ids = self.source.tokenizer.encode(self.expanded(text, pictures), add_special_tokens=False)
        tokens = Tokens(ids, [1] * len(ids), self.locate(ids, pictures))
        theirs = self._call(pictures, text)
        if theirs.pop("input_ids")[0].tolist() != ids:
            raise ValueError("it changes the chat template's text, as by putting a BOS token before it")
        ours = self.inputs(tokens)
        for name in sorted(ours.keys() | theirs.keys()):
            both = name in ours and name in theirs
            if not both or (isinstance(theirs[name], torch.Tensor) and not torch.equal(theirs[name], ours[name])):
                raise ValueError(f"the {name} that it makes for a picture depend on the rest of the conversation")
        return tokens

    def _processed(self, pictures: Sequence[Picture]) -> Processed:
        inputs = self._call(pictures, " ".join([self.token.join(self._frame)] * len(pictures)))
        ids = inputs.pop("input_ids")
        positions = [at for start, end, _ in self.locate(ids[0].tolist(), pictures) for at in range(start, end)]
        by_token = {name: inputs.pop(name)[0, positions] for name in list(inputs) if "token_type" in name}
        return Processed(ids[0, positions].tolist(), by_token, inputs)

    def _call(self, pictures: Sequence[Picture], text: str, offsets: bool = False) -> dict[str, Any]:
        inputs = model_inputs(self.source, text, [picture.open() for picture in pictures], offsets)
        inputs.pop("attention_mask", None)
        return inputs


def model_inputs(processor: Any, text: str, images: list[Any], offsets: bool = False) -> dict[str, Any]:
    """What a transformers processor makes of one text. With `offsets` the ids are lists, and it says what it wrote."""
    import torch

    tensors = {"return_tensors": "pt"}
    asked: dict[str, Any] = {"return_text_replacement_offsets": True, "images_kwargs": tensors} if offsets else tensors
    if "mm_token_type_ids" in getattr(processor, "model_input_names", ()):  # Cosmos 3 Edge's gives them only if asked
        asked = asked | {"return_mm_token_type_ids": True}
    nested = images if len(images) == 1 else [images]  # GOT-OCR2's takes no list of lists
    inputs = processor(text=[text], images=nested, add_special_tokens=False, **asked)
    # Llama 4's pixels are in bf16, and the towers may run in fp32.
    return {name: x.float() if getattr(x, "dtype", None) == torch.bfloat16 else x for name, x in inputs.items()}


def sample_text(processor: Any, count: int) -> str:
    """The conversation of `Processor.sample`, as a transformers processor writes it."""
    asked = [*[{"type": "image"}] * count, {"type": "text", "text": "What is there?"}]
    answer = [{"type": "text", "text": "A red disc."}]
    messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
    if not processor.chat_template:
        raise ValueError("it has no chat template; give one with model.chat_template")
    return str(processor.apply_chat_template(messages, tokenize=False))


def open_processor(name: str, **loading: Any) -> Any:
    """`AutoProcessor`, even where its part for videos cannot load, as it cannot without torchvision."""
    import transformers

    pillow()
    try:
        try:
            processor = transformers.AutoProcessor.from_pretrained(name, **loading)
        except (ImportError, OSError, ValueError):
            kind = _class_of(name, loading)
            if "video_processor" not in kind.get_attributes():
                raise
            processor = without_videos(kind).from_pretrained(name, **loading, video_processor={})
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        advice = "Install the package that this names" if isinstance(error, ImportError) else "Check its files"
        if not transformers.utils.is_torchvision_available():  # transformers often reports this as a missing file
            advice += ", or install torchvision, which some processors need"
        raise InputError(f"The processor of {name}, which pictures need, does not open. {advice}. ({cause})") from error
    if not (hasattr(processor, "image_processor") and getattr(processor, "image_token", None)):
        raise InputError(
            f"{name} has no processor that puts a token in a picture's place, so it takes no pictures here."
        )
    return processor


def _class_of(name: str, loading: Mapping[str, Any]) -> Any:
    import transformers

    readers = transformers.ProcessorMixin.get_processor_dict, transformers.ImageProcessingMixin.get_image_processor_dict
    for read in readers:
        if named := read(name, **loading)[0].get("processor_class"):
            return getattr(transformers, named)
    return transformers.PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(name, **loading))]


def without_videos(kind: Any) -> Any:
    """A class of processor that takes anything for its video processor."""

    def check(self: Any, name: str, part: Any) -> Any:
        return None if name == "video_processor" else kind.check_argument_for_proper_class(self, name, part)

    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": check})


def own_options(processor: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are the processor's own, such as the tokens of a tile. The rest are its image processor's."""
    parameters = inspect.signature(type(processor)).parameters.keys() - {"chat_template", "kwargs"}
    for_images = processor.image_processor.valid_kwargs.__annotations__.keys() - {"image_seq_length"}
    names = parameters - for_images - set(processor.get_attributes())
    return {key: value for key, value in options.items() if key in names}


def _with_options(processor: Any, options: Mapping[str, Any]) -> Any:
    """A copy of the image processor with these options."""
    images = processor.image_processor
    # The processor passes some options with each call, so the image processor's would change nothing, here or later.
    fixed = getattr(processor, "images_kwargs", None) or {}
    known = {*images.valid_kwargs.__annotations__, *images.to_dict()} - _NOT_OPTIONS - fixed.keys()
    for key in options.keys() - known:
        raise InputError(f"model.processor.{key} is not an option of this model's processor. {suggest(key, known)}")
    try:
        return type(images).from_dict(images.to_dict() | dict(options))
    except Exception as error:
        raise InputError(f"model.processor: {type(images).__name__} refuses these options. ({error})") from error
