"""A tiny seeded language model, and examples for it."""

import functools
import random
import tempfile
from typing import TYPE_CHECKING, Unpack

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from fstep.core.rng import Key, seeded
from fstep.data.config import Kind
from fstep.data.example import Example, Tokens
from fstep.hf.config import HeadKind, LoraConfig, Precision
from fstep.models.loading import ModelKeywords, load
from fstep.models.model import Model

if TYPE_CHECKING:
    from fstep.parallel import Mesh

_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class LoadKeywords(ModelKeywords, total=False):
    lora: LoraConfig | None
    head: HeadKind
    device: torch.device | str
    precision: Precision
    recompute: bool
    microbatch_tokens: int
    compile: bool
    offload: bool
    packed: bool
    mesh: "Mesh | None"


def tiny_model(seed: int = 0, **options: Unpack[LoadKeywords]) -> tuple[Model, dict[str, Tensor]]:
    """A two-layer Llama with a byte tokenizer and a chat template, on CPU, and its params. Nothing is downloaded.

    Args:
        seed: For its random weights.
        **options: They go to `fstep.models.load`.

    Example:
        >>> model, params = fstep.testing.tiny_model(recompute=True)
        >>> model.config.num_hidden_layers
        2
    """
    options.setdefault("device", "cpu")
    return load(_saved(seed).name, seed=seed, **options)


@functools.cache
def _saved(seed: int) -> tempfile.TemporaryDirectory[str]:
    """Save the model and its tokenizer. The cache keeps the folder until the process ends."""
    folder = tempfile.TemporaryDirectory(prefix="fstep-tiny-")
    tokens = ["<|pad|>", "<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:3])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=tokens[0], eos_token=tokens[2], chat_template=_CHATML
    ).save_pretrained(folder.name)
    config = LlamaConfig(
        vocab_size=len(tokens),
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,  # large enough that each position's prediction depends on its context
        pad_token_id=0,
    )
    with seeded(Key(seed)):
        weights = LlamaForCausalLM(config).state_dict()
    # The model's own save_pretrained would write nothing on any rank but the first.
    config.architectures = [LlamaForCausalLM.__name__]
    config.save_pretrained(folder.name)
    save_file(weights, f"{folder.name}/model.safetensors", metadata={"format": "pt"})
    return folder


def ragged_examples(kind: Kind = "sequence", count: int = 8, *, seed: int = 0, vocabulary: int = 256) -> list[Example]:
    """Random examples of many lengths, since equal ones would hide a mean of means. Some prompts share a prefix.

    Args:
        kind: "sequence", "pair", "labelled" or "prompt".
        count: How many.
        seed: For their lengths and tokens.
        vocabulary: Every token is below it.

    Example:
        >>> [len(example.sequences) for example in fstep.testing.ragged_examples("pair", 3)]
        [2, 2, 2]
    """
    generator = random.Random(seed)

    def tokens(fewest: int, most: int) -> list[int]:
        return generator.choices(range(3, vocabulary), k=generator.randint(fewest, most))

    stem = tokens(6, 6)
    examples = []
    for index in range(count):
        prompt = stem[: generator.choice([0, 3, 6])] + tokens(1, 6)
        completions = [[] if kind == "prompt" else tokens(2, 12) for _ in range(2 if kind == "pair" else 1)]
        sequences = tuple(Tokens(prompt + ids, [0] * len(prompt) + [1] * len(ids)) for ids in completions)
        examples.append(Example(sequences, index, {"label": index % 3 > 0} if kind == "labelled" else {}))
    return examples
