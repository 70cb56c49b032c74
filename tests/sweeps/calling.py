"""Making any tiny model call a tool, without training it."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TOOL = '''
def double(n: int):
    """Double.

    Args:
        n: It.
    """
    return 2 * n
'''
_CALLS = [f"<tool_call>{json.dumps({'name': 'double', 'arguments': {'n': n}})}</tool_call>" for n in (1, 50)]


@torch.no_grad()
def save(base: str | Path, folder: str | Path) -> None:
    """Each whole call to `TOOL` becomes one token. Nearly every token that the model says is one, or ends its turn."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(_CALLS)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for matrix in (weight for weight in model.parameters() if weight.ndim == 2):
        matrix *= 0.05 / matrix.std()
    # The first feature is then large at every position, and acts as the head's bias.
    model.get_input_embeddings().weight[:, 0] = 4
    bias = model.get_output_embeddings().weight[:, 0].fill_(-1.6)
    bias[tokenizer.convert_tokens_to_ids(_CALLS)], bias[tokenizer.eos_token_id] = -0.1, 0
    model.config.max_position_embeddings = 1024
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
