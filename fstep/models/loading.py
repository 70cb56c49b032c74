"""`load`: from a name to a pure model and the weights that train.

transformers and peft build an ordinary module. Its weights are then taken out and moved to the device, and the probe
finds the fastest way to run what is left.
"""

import functools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, get_args

import attrs
import msgspec
import torch
from torch import Tensor

from fstep import settings
from fstep.core.ranks import find_device
from fstep.core.rng import Key, seeded
from fstep.data.example import Example, Tokens
from fstep.data.processor import Processor
from fstep.errors import InputError
from fstep.hf import export, meta_model, pretrained, quantized, vision, weights
from fstep.hf.config import HeadKind, LoraConfig, ModelConfig, Precision, check_exact, check_fp8
from fstep.hf.pretrained import Pretrained
from fstep.kernels import choice, matmul
from fstep.models import fused, probe, runner
from fstep.models.capabilities import Capabilities
from fstep.models.execution import Execution, find_precision
from fstep.models.forward_pass import ForwardPass
from fstep.models.model import VALUE_HEAD, Model, ModelInfo
from fstep.models.vision import Vision
from fstep.models.weights import Placement, spill

if TYPE_CHECKING:
    from fstep.parallel import Mesh


class ModelKeywords(TypedDict, total=False):
    revision: str | None
    config: Mapping[str, Any]
    chat_template: str | None
    add_tokens: Sequence[str]
    eos_token: str | None
    freeze: Sequence[str]
    quantize: Literal["nf4"] | None
    dropout: bool | None
    router_balance: float | None
    trust_remote_code: bool
    pictures: bool | None
    processor: Mapping[str, Any]
    train_vision: Literal["projector", "all"] | None


def load(
    name: str | os.PathLike[str],
    *,
    lora: LoraConfig | None = None,
    head: HeadKind = "lm",
    seed: int = 0,
    device: torch.device | str = "auto",
    precision: Precision = "auto",
    recompute: bool = False,
    microbatch_tokens: int = 2048,
    sampling_gb: float | None = None,
    compile: bool = False,
    offload: bool = False,
    packed: bool = True,
    mesh: "Mesh | None" = None,
    **options: Unpack[ModelKeywords],
) -> tuple[Model, dict[str, Tensor]]:
    """A causal language model as a pure function, and the fp32 weights that train.

    Args:
        name: A hub name, or the folder of a model, an adapter or a finished run.
        lora: Train this adapter, and not all the weights.
        head: "reward" scores sequences, and "value" adds a value head to the language model.
        seed: It initialises what is new: adapters, and a reward or value head.
        device: "auto" is a GPU if there is one.
        precision: The dtype of matmuls. "auto" is bf16 where that is faster, fp16 on an older GPU, and else fp32.
        recompute: Whether backward computes each layer again, to save memory.
        microbatch_tokens: The most positions that the model runs at once. A longer example runs in chunks.
        sampling_gb: The memory, in GB, that sets how many samples are drawn at once. Default: from what is free.
        compile: Compile each layer with `torch.compile`.
        offload: On a GPU, keep what backward needs in host memory.
        packed: False runs the model's own forward, a sequence at a time.
        mesh: The model goes on this mesh's device, and the weights that the mesh splits are DTensors.
        **options: The other keys of a config's `[model]` section.

    Example:
        >>> fstep.models.export(*fstep.testing.tiny_model(), "tiny")
        >>> model, params = fstep.models.load("tiny", freeze=["*embed*"])
        >>> model.path, "model.embed_tokens.weight" in params
        ('packed', False)
    """
    config = settings.convert({"name": os.fspath(name), **options}, ModelConfig, "model.")
    lora = lora and settings.convert(msgspec.to_builtins(lora), LoraConfig, "lora.")
    for argument, value, choices in (("head", head, get_args(HeadKind)), ("precision", precision, get_args(Precision))):
        if value not in choices:
            raise InputError(f"fstep.models.load: {argument} is one of {', '.join(choices)}, not {value!r}.")
    if sampling_gb is not None and not (type(sampling_gb) in (int, float) and 0 < sampling_gb < math.inf):
        raise InputError(f"fstep.models.load: sampling_gb is a positive number or None, not {sampling_gb!r}.")
    check_fp8(precision, compile, packed, mesh.tensor_size if mesh else 1)
    device = mesh.device if mesh and device == "auto" else find_device(device)
    source = pretrained.open_pretrained(config.name, trust=config.trust_remote_code, revision=config.revision)
    source = pretrained.customize(source, config)
    matmuls = find_precision(precision, device, source.width)
    execution = Execution(matmuls, recompute, microbatch_tokens, compile, offload=offload, sampling_gb=sampling_gb)
    execution = attrs.evolve(execution, matmul=matmul.fastest(source.width))
    return build(
        source, config, lora, head=head, seed=seed, device=device, execution=execution, packed=packed, mesh=mesh
    )


def build(
    source: Pretrained,
    config: ModelConfig,
    lora: LoraConfig | None = None,
    *,
    head: HeadKind = "lm",
    seed: int = 0,
    device: torch.device,
    execution: Execution | None = None,
    packed: bool = True,
    mesh: "Mesh | None" = None,
) -> tuple[Model, dict[str, Tensor]]:
    """Load a model that has been opened. It returns what `load` does."""
    key = Key(seed).fold("model")
    reward = head == "reward"
    execution = execution or Execution()
    check_exact(bool(mesh and mesh.exact), compile=execution.compile)
    with seeded(key):  # transformers initialises from the global generator
        module, adapter_on_towers, vision_weights, tower_names = _assemble(source, config, lora, reward, key, mesh)
    inner = meta_model.inner(module)
    placement = mesh.placement(inner, _trains(config, lora)) if mesh else Placement()
    to_quantize = _layer_matrices(inner) if config.quantize else set()
    in_16_bits = _kept_in_16_bits(inner, execution.dtype)

    meta, parameters = meta_model.strip(module, adapter_on_towers)
    for parameter in module.parameters():  # not by `module.to`, in which a tower of timm's reads its emptied buffers
        parameter.data = _in_fp32(parameter.data)
    for name, buffer in module.named_buffers(remove_duplicate=False):
        meta_model.assign(module, name, _in_fp32(buffer).to(device))
    trained = _trained_names(config.freeze, meta, parameters, [*vision_weights, *tower_names])
    vision_weights = vision.to_device(vision_weights, config.freeze, device, execution.dtype)
    lossless = {name: weight.dtype for name, weight in parameters.items() if id(weight) in in_16_bits and not lora}
    params: dict[str, Tensor] = {}
    frozen: dict[str, Tensor | quantized.Quantized] = {}
    for name in list(parameters):  # a tensor at a time, so that the whole model never exists in fp32
        parameter = parameters.pop(name)
        trains = name in trained
        if coded := _as_quantized(parameter, id(parameter) in to_quantize and not trains, device):
            codes, scales = (placement.piece(name, part, device, part.dtype) for part in quantized.stored(coded))
            frozen[name] = attrs.evolve(coded, codes=codes, scales=scales)
        elif trains:
            params[name] = placement.piece(name, parameter.detach(), device, torch.float32)
        else:
            dtype = parameter.dtype if id(parameter) in in_16_bits else torch.float32
            frozen[name] = placement.piece(name, parameter.detach(), device, dtype)
    del parameter, coded  # they would keep their whole file mapped

    placed = meta.placed({**frozen, **params})
    capabilities = probe.find_capabilities(inner, placed, placement, device, reward, packed)
    if vision_weights:
        params |= {name: weight.detach() for name, weight in vision_weights.items() if weight.requires_grad}
        capabilities = _with_vision(capabilities, source, vision_weights, placed, placement)
    if execution.precision == "fp8" and params:  # a teacher or a reward model may stay in bf16
        _check_fp8_model(capabilities)
    if execution.compile:
        runner.check(capabilities.dropout, device)
    if placement.splits_blocks:
        probe.check_split_blocks(capabilities, placed, device)

    generation = getattr(capabilities.plain.template, "generation_config", None)
    info = ModelInfo(source.base, head, source.context_length, 0.0, capabilities.width, source.tokenizer, generation)
    model = Model(info, device, source, meta, frozen, capabilities, placement, execution, lossless)
    if head == "value":
        params |= _value_head(model, key.fold("value"))
    balance = _router_balance(model, params, config.router_balance)
    balanced = attrs.evolve(model, info=attrs.evolve(info, router_balance=balance))
    # The proof that examples can be split gathers weights, so it cannot wait for one rank to meet a long example.
    if placement.context.size > 1:
        probe.require("execution.context_parallel", balanced, params)
    elif placement.is_spread:
        probe.obstacle(model, params)
    _first_pass(model, params)
    return balanced, params


def _assemble(
    source: Pretrained, config: ModelConfig, lora: LoraConfig | None, reward: bool, key: Key, mesh: "Mesh | None"
) -> tuple[Any, dict[str, Tensor], dict[str, Tensor], list[str]]:
    """Make an ordinary module with its new tokens, its adapter and empty towers, in the mode that it will train in.

    Returns the module, the adapter's weights on the towers, the vision weights, and the names of all the towers'.
    """
    if config.quantize:
        if lora is None:
            raise InputError("model.quantize: 4-bit weights cannot train. Add a [lora] section.")
        quantized.bitsandbytes()
    if lora and (config.quantize or pretrained.quantization(source.config)) and mesh and mesh.tensor_size > 1:
        raise InputError("execution.tensor_parallel cannot split 4-bit weights, or FP8. Use shard = true in its place.")
    pictures = config.pictures or config.train_vision
    if pictures:
        vision.check_config(source)
    meta = weights.build_on_meta(source, reward)
    if pictures:
        if mesh and mesh.context_size > 1:
            raise InputError("execution.context_parallel does not work with pictures. Use shard = true in its place.")
        vision.check(source, meta)
    if lora or source.adapter:
        from fstep.hf import adapters  # peft takes seconds to import
    if lora:
        adapters.check(source, lora, meta)
    if mesh:
        mesh.placement(_without_towers(meta), _trains(config, lora))  # refuses a layout before the weights load

    module = weights.read_model(source, meta, reward, key, keep_quantized=lora is not None, defer=True)
    towers_as_read = vision.tower_weights(module)
    weights.grow_vocabulary(module, source)
    text = module.config.get_text_config()
    if reward and text.pad_token_id is None:  # a classifier needs it to find the end of a padded row
        pad = source.tokenizer.pad_token_id
        module.config.pad_token_id = text.pad_token_id = source.tokenizer.eos_token_id if pad is None else pad
    if not reward:
        export.adopt_stop_ids(module, source)
    if lora or source.adapter:
        keep = functools.partial(spill, folder=None) if mesh and mesh.shard else lambda weight: weight
        module = adapters.attach(module, source, lora, key.fold("adapter"), reward, keep)

    module.train(config.dropout is not False)
    for name, part in module.named_modules():
        if name.endswith("lora_dropout"):
            part.train()
    inner = meta_model.inner(module)
    if pretrained.is_multimodal(inner.config) and inner.base_model not in (inner, inner.get_decoder()):
        inner.base_model.training = False  # it has no dropout of its own, and Molmo's would refuse text in training
    vision_weights = vision.take_weights(inner, vision.trained_parts(meta, source.train_vision)) if pictures else {}
    return module, vision.empty_towers(inner, towers_as_read), vision_weights, list(towers_as_read)


def _trains(config: ModelConfig, lora: LoraConfig | None) -> bool:
    """False for a teacher or a reward model."""
    return lora is not None or "*" not in config.freeze


def _without_towers(meta: Any) -> Any:
    if vision.towers(meta):
        meta = meta_model.clone(meta)
        vision.empty_towers(meta, {})
    return meta


def _layer_matrices(model: Any) -> set[int]:
    """The ids of the matrices in the layers: linear maps, and stacks of experts."""
    return {
        id(parameter)
        for layer in meta_model.layers(model).values()
        for module in layer.modules()
        for parameter in module.parameters(recurse=False)
        if (parameter.ndim == 2 and isinstance(module, meta_model.LINEAR))
        or (parameter.ndim == 3 and meta_model.holds_experts(module))
    }


def _kept_in_16_bits(model: Any, dtype: torch.dtype) -> set[int]:
    """The ids of the matrices that were published in 16 bits and are only multiplied or looked up."""
    kept = {torch.bfloat16, dtype} if dtype in choice.HALF else set()
    table = meta_model.plain_embedding(model)
    matrices, others = set[int](), set[int]()
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            is_matrix = isinstance(module, meta_model.LINEAR) and name == "weight" and parameter.dtype in kept
            is_table = module is table and parameter.dtype == dtype == torch.bfloat16
            (matrices if is_matrix or is_table else others).add(id(parameter))
    stacks = [stack for module in model.modules() for stack in getattr(module, "multiplied_stacks", ())]
    stacks += meta_model.experts(model).values()
    return (matrices - others) | {id(stack) for stack in stacks if stack.dtype in kept}


def _in_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _trained_names(
    freeze: Iterable[str], meta: meta_model.MetaModel, parameters: Mapping[str, Tensor], vision_names: Iterable[str]
) -> set[str]:
    """The parameters that require a gradient, and that no pattern in `freeze` matches. One may name a tower."""
    trainable = [name for name, parameter in parameters.items() if parameter.requires_grad]
    trained = set(trainable)
    for pattern in freeze:
        matched = {name for alias, name in meta.names.items() if fnmatchcase(alias, pattern) and name in trainable}
        if not matched and not any(fnmatchcase(name, pattern) for name in vision_names):
            raise InputError(
                f"model.freeze: {pattern!r} matches no weight that would train. Patterns match whole names, such as "
                f"{', '.join(trainable[:2])}; use * for the parts that vary."
            )
        trained -= matched
    return trained


def _as_quantized(parameter: Tensor, to_nf4: bool, device: torch.device) -> quantized.Quantized | None:
    """A weight's codes, if it is to be held as such. One that was published in 4 bits is not quantized again."""
    published = parameter.quantized if isinstance(parameter, quantized.StandIn) else None
    if to_nf4 and (not published or isinstance(published.format, quantized.BlockFp8)):
        return quantized.quantize_on(published.defer(torch.float32) if published else parameter.detach(), device)
    return published


def _with_vision(
    capabilities: Capabilities,
    source: Pretrained,
    vision_weights: dict[str, Tensor],
    placed: quantized.Weights,
    placement: Placement,
) -> Capabilities:
    processor = Processor.of(source.tokenizer)
    assert processor is not None
    trained = {name: weight for name, weight in vision_weights.items() if weight.requires_grad}
    frozen = {name: weight for name, weight in vision_weights.items() if name not in trained}
    text_token = source.tokenizer.encode("a", add_special_tokens=False)[-1]
    unprobed = Vision(processor, capabilities.plain, frozen, tuple(trained), source.config.image_token_id, text_token)
    supply = capabilities.plain.supply(placed, whole=placement.splits_blocks)
    call = ForwardPass(supply, dropout=capabilities.dropout, towers=trained)
    device = next(iter(vision_weights.values())).device
    return attrs.evolve(capabilities, vision=probe.find_picture_path(unprobed, capabilities, call, device))


def _check_fp8_model(capabilities: Capabilities) -> None:
    if not capabilities.packed:
        path = capabilities.describe()
        raise InputError(f'execution.precision: fp8 cannot serve this model, whose path is {path}. Use "bf16".')
    if not fused.runs_in_fp8(meta_model.layers(capabilities.packed.template).values()):
        raise InputError(
            "execution.precision: fp8 is for nn.Linear maps whose sides are multiples of 16, and this model's layers "
            'have none. Use "bf16".'
        )


def _value_head(model: Model, key: Key) -> dict[str, Tensor]:
    """A new value head on the head's input. It starts small: those features can be large, and values start near 0."""
    if not model.capabilities.to_head:
        raise InputError("model.name: this model's head cannot be run apart from it, so it takes no value head.")
    width = next(meta_model.head_of(model.capabilities.plain.template).parameters()).shape[-1]
    weight = torch.randn(1, width, generator=key.generator()) * 0.01 / width**0.5
    return dict(zip(VALUE_HEAD, (weight.to(model.device), torch.zeros(1, device=model.device)), strict=True))


@torch.no_grad()
def _router_balance(model: Model, params: dict[str, Tensor], asked: float | None) -> float:
    """The weight of the experts' balancing term, or 0 if the model gives no router logits."""
    weight = getattr(model.config, "router_aux_loss_coef", 0.0) if asked is None else asked
    if not weight:
        return 0.0
    tokens = torch.zeros(2, dtype=torch.long, device=model.device)
    call = attrs.evolve(model.forward_pass(params), routers=True, execution=Execution())
    try:
        routers = model.capabilities.plain.run(call, tokens, tokens, None, model.capabilities.to_head)[1:]
    except (AttributeError, TypeError, RuntimeError):
        routers = []
    if routers and hasattr(model.config, "num_experts_per_tok"):
        return weight
    if asked:
        raise InputError("model.router_balance: this model gives no router logits to balance. Leave the key out.")
    return 0.0


@torch.no_grad()
def _first_pass(model: Model, params: dict[str, Tensor]) -> None:
    """Choose the kernels by a short pass, so that the ranks can agree on them and a run can name them at its start.

    It also refuses a model that overflows fp16 on any input.
    """
    model = attrs.evolve(model, execution=attrs.evolve(model.execution, compile=False))
    if model.capabilities.packed or model.execution.precision == "fp16":
        prediction = model(params, model.batch([Example((Tokens([0, 1, 2], [0, 1, 1]),))]), Key(0))
        if model.info.head != "reward":
            prediction.logprobs(), prediction.token_totals(), prediction.with_entropy(1.0)
    choice.agree(model.ranks.all_gather_json)
