"""`model.config`: checking overrides of a model's own config, and writing them into its config.json.

The edited file is the one truth. A run builds its config from it, so whatever transformers derives from a key follows.
"""

import copy
import inspect
import re
from collections.abc import Collection, Mapping
from typing import Any

import transformers

from fstep.errors import InputError, printable, suggest
from fstep.hf import hub

Table = dict[str, Any]
_LOADING = re.compile(
    r"_.*|auto_.*|custom_.*|transformers_.*|.*_(class|implementation|files?|path)|(.*_)?kernels?"
    r"|architectures?|model_type|trust_remote_code|quantization_config"
)
"""The keys that choose code or files. They are refused even where a family declares them."""
_SET_ELSEWHERE = {"eos_token_id": "model.eos_token", "vocab_size": "model.add_tokens"}
_SET_ELSEWHERE |= dict.fromkeys(("dtype", "torch_dtype"), "execution.precision or export.dtype")
_ROPE = "rope_parameters"
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")
"""The keys of `rope_parameters` that transformers 4 has beside its `rope_scaling`."""
_ORIGINAL = "original_max_position_embeddings"


def apply(config: Any, settings: Table, overrides: Mapping[str, Any], key: str) -> tuple[Any, Table]:
    """Return `config` and its file, `settings`, as they are with `overrides`. Neither argument changes."""
    _refuse_code(overrides, key)
    edited = copy.deepcopy(settings)
    _edit(edited, config, copy.deepcopy(dict(overrides)), key)
    try:
        built = type(config).from_dict(copy.deepcopy(edited), name_or_path=config.name_or_path)
    except Exception as error:  # its validators raise many kinds
        cause = hub.first_line(error.__cause__ or error)
        raise InputError(printable(f"{key}: transformers refuses these values. Correct them. ({cause})")) from error
    _check_taken(built, overrides, key)
    return built, edited


def text_key(config: Any) -> str | None:
    """The name of the language model's part of a multimodal config."""
    return next((name for name in config.sub_configs if getattr(config, name) is config.get_text_config()), None)


def part_of(settings: Table, config: Any, name: str | None) -> Table:
    """The table of config.json for the sub-config `name`. Qwen2-VL's files have the text's keys at the top."""
    if name is None or (name == text_key(config) and not settings.get(name) and "hidden_size" in settings):
        return settings
    settings[name] = settings.get(name) or {}
    table: Table = settings[name]
    return table


def as_keywords(published: Any, config: Any) -> Table:
    """The keywords of `from_pretrained` that make the config `published` into `config`."""
    before = published.to_dict()
    keywords = _differences(before, config.to_dict())
    for name in keywords.keys() & config.sub_configs.keys():  # these are updated, and any other table is replaced
        keywords[name] = _differences(before[name] or {}, keywords[name])
    return {name: value for name, value in keywords.items() if value != {} or name not in config.sub_configs}


def _differences(before: Table, after: Table) -> Table:
    return {name: value for name, value in after.items() if value != before.get(name) and not name.startswith("_")}


def _refuse_code(overrides: Mapping[str, Any], key: str) -> None:
    for name, value in overrides.items():
        if _LOADING.fullmatch(name):
            raise InputError(printable(f"{key}.{name} would choose the model's code or files. Leave it out."))
        if isinstance(value, Mapping):
            _refuse_code(value, f"{key}.{name}")


def _declared(config: Any) -> set[str]:
    """The family's own keys. transformers would accept any other, and ignore it."""

    def arguments(kind: type[Any]) -> set[str]:
        parameters = inspect.signature(kind.__init__).parameters.values()
        return {parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD}

    names = arguments(type(config)) - arguments(transformers.PreTrainedConfig)
    names |= {alias for alias, name in config.attribute_map.items() if name in names}
    return names | {"rope_scaling", *_BESIDE_SCALING} if _ROPE in names else names


def _by_part(config: Any, overrides: Mapping[str, Any]) -> Table:
    """`overrides`, with the keys of a multimodal model's language model under its part too."""
    if (text := text_key(config)) is None or not isinstance(overrides.get(text, {}), Mapping):
        return dict(overrides)
    of_text = {name: value for name, value in overrides.items() if name in _declared(config.get_text_config())}
    of_whole = {name: value for name, value in overrides.items() if name in _declared(config) or name not in of_text}
    return of_whole | {text: {**of_text, **overrides.get(text, {})}} if of_text else of_whole


def _edit(table: Table, config: Any, overrides: Table, key: str) -> None:
    rope: Table = {}
    for name, value in _by_part(config, overrides).items():
        if name in _SET_ELSEWHERE:
            raise InputError(f"{key}.{name} has a key of its own. Set {_SET_ELSEWHERE[name]} in its place.")
        if name not in _declared(config):
            _refuse_unknown(name, _declared(config) | _declared(config.get_text_config()), key)
        if name in config.sub_configs and getattr(config, name) is not None:
            part = part_of(table, config, name)
            _edit(part, getattr(config, name), _as_table(value, f"{key}.{name}"), f"{key}.{name}")
        elif name in (_ROPE, "rope_scaling"):
            rope |= _as_table(value, f"{key}.{name}")
        elif name in _BESIDE_SCALING and getattr(config, _ROPE, None):
            rope[name] = value
        else:
            actual = config.attribute_map.get(name, name)
            spellings = [other for other in table if config.attribute_map.get(other, other) == actual]
            table |= dict.fromkeys(spellings or [actual], value)
    if rope:
        _edit_rope(table, config, rope, f"{key}.{_ROPE}")


def _refuse_unknown(name: str, known: Collection[str], key: str) -> None:
    offered = [other for other in known if not _LOADING.fullmatch(other)]
    raise InputError(printable(f"{key}.{name} is not a key of this model's config. {suggest(name, offered)}"))


def _as_table(value: Any, key: str) -> Table:
    if not isinstance(value, Mapping):
        raise InputError(f"{key} cannot be {value!r:.80}. Give a table of its keys.")
    return dict(value)


def _edit_rope(table: Table, config: Any, given: Table, key: str) -> None:
    """Write RoPE's settings as the file spells them, so that the export opens wherever its base does."""
    rope = copy.deepcopy(getattr(config, _ROPE) or {})
    layer_types = [name for name, value in rope.items() if isinstance(value, dict)]
    if not layer_types:
        rope = _changed_rope(rope, given, config, key)
    elif strays := given.keys() - set(layer_types):
        raise InputError(
            f"{key}: this model has a RoPE for each of {' and '.join(layer_types)}. Put {min(strays)!r} under one of "
            f"them, as in {key}.{min(layer_types)}."
        )
    else:
        for name, value in given.items():
            rope[name] = _changed_rope(rope[name], _as_table(value, f"{key}.{name}"), config, f"{key}.{name}")
    if table.get(_ROPE) or layer_types:
        table.pop("rope_scaling", None)
        table[_ROPE] = rope
    else:
        beside = {name: rope.pop(name) for name in _BESIDE_SCALING if name in rope}
        table |= beside | {"rope_scaling": None if rope == {"rope_type": "default"} else rope}
    # These would outrank those within.
    table |= {name: given[name] for name in (*_BESIDE_SCALING, _ORIGINAL) if name in given and name in table}


def _changed_rope(rope: Table, given: Table, config: Any, key: str) -> Table:
    """One RoPE's settings with those that are `given`. Another kind of scaling inherits nothing of the old kind."""
    given = {"rope_type" if name == "type" else name: value for name, value in given.items()}
    known = {*transformers.RopeParameters.__annotations__, *rope}
    if unknown := given.keys() - known:
        _refuse_unknown(min(unknown), known, key)
    kind = given.get("rope_type", rope.get("rope_type"))
    kinds = ["default", *transformers.ROPE_INIT_FUNCTIONS]
    if kind not in (*kinds, rope.get("rope_type")):
        raise InputError(f"{key}.rope_type cannot be {kind!r:.80}. {suggest(str(kind), kinds)}")

    def is_scaling(name: str) -> bool:
        return name not in ("rope_type", *_BESIDE_SCALING) and "mrope" not in name

    if kind == "default" and (unused := [name for name in given if is_scaling(name)]):
        raise InputError(f'{key}.{unused[0]} needs a kind of scaling. Add a rope_type, such as "yarn".')
    factor = given.get("factor", 1)
    if type(factor) not in (int, float) or not 1 <= factor <= 1e6:
        raise InputError(f"{key}.factor cannot be {factor!r:.80}. Give a number from 1 to a million.")
    if kind != rope.get("rope_type"):
        rope = {name: value for name, value in rope.items() if not is_scaling(name)}
        if kind in ("yarn", "longrope", "llama3"):  # transformers would take a length that was raised with it
            rope[_ORIGINAL] = config.max_position_embeddings
    return rope | given


def _check_taken(config: Any, overrides: Mapping[str, Any], key: str) -> None:
    """Refuse a key that transformers has replaced with a value of its own."""
    for name, value in _by_part(config, overrides).items():
        actual = getattr(config, name, value)
        if isinstance(actual, transformers.PreTrainedConfig):
            _check_taken(actual, value, f"{key}.{name}")
        elif not isinstance(value, Mapping | list | tuple) and actual != value and name not in _BESIDE_SCALING:
            raise InputError(
                f"{key}.{name} would have no effect: transformers makes it {actual!r:.80}, from the config's other "
                "keys. Change those too, or leave it out."
            )


def context_length(config: Any) -> int | None:
    """The most tokens in a sequence: the positions that the config names, or as many as its RoPE is scaled to."""
    limit: int | None = getattr(config, "max_position_embeddings", None)
    if not limit:
        return None
    rope = getattr(config, _ROPE, None) or {}
    by_layer = {name: settings for name, settings in rope.items() if isinstance(settings, dict)}
    if not by_layer:
        return _scaled_length(rope, limit)
    far_seeing = [settings for name, settings in by_layer.items() if "sliding" not in name]
    if any(settings.get("rope_type") == "linear" for settings in far_seeing):  # Gemma 3's length already counts it
        return limit
    return min((_scaled_length(settings, limit) for settings in far_seeing), default=limit)


def _scaled_length(rope: Table, limit: int) -> int:
    kind = rope.get("rope_type")
    original = rope.get(_ORIGINAL) or limit
    if kind in ("llama3", "longrope") and original < limit:  # Llama 3.2's factor overshoots the length that it names
        return limit
    return limit if kind == "default" else max(limit, int(original * (rope.get("factor") or 1)))
