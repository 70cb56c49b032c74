"""The peer where TRL is not installed: a plain loop over padded batches of a transformers model."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from fstep.gpu_check import works
from fstep.gpu_check.check import Result
from fstep.gpu_check.rewards import odd_tokens
from fstep.models.execution import Execution, find_precision

Pair = tuple[list[int], list[int]]


def timed(folder: Path, name: str, settings: dict[str, Any]) -> Iterator[Result]:
    job = works.read(name, folder)
    config = job["config"]
    base, kind = config["model"]["name"], config["objective"]["kind"]
    batch, size = config["train"]["batch_size"], settings["per_device_train_batch_size"]
    model = AutoModelForCausalLM.from_pretrained(base, dtype=_dtype() if "lora" in config else torch.float32).cuda()
    if settings["gradient_checkpointing"]:
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
    if "lora" in config:
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    reference = AutoModelForCausalLM.from_pretrained(base, dtype=_dtype()).cuda() if kind == "dpo" else None
    tokenizer = AutoTokenizer.from_pretrained(base)
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trained, config["optimizer"]["lr"], weight_decay=0, fused=True)
    scaler = torch.GradScaler("cuda", init_scale=1024, enabled=_dtype() == torch.float16)
    rows = []
    for step in range(works.STEPS):
        started = time.perf_counter()
        window = job["rows"][step * batch : (step + 1) * batch]
        total = torch.zeros(())
        pairs = _sampled(model, tokenizer, window, config["objective"]) if kind == "grpo" else _given(window)
        count = len(window) if reference else sum(len(completion) for _, completion in pairs)
        weights = _advantages(pairs, config["objective"]["group_size"]) if kind == "grpo" else torch.ones(len(pairs))
        for start in range(0, len(pairs), size):
            logprobs = _logprobs(model, pairs[start : start + size])
            if reference:
                with torch.no_grad():
                    anchor = _logprobs(reference, pairs[start : start + size])
                loss = -functional.logsigmoid(-0.1 * (logprobs - anchor).view(-1, 2).diff()).sum() / count
            else:
                loss = -(logprobs * weights[start : start + size].cuda()).sum() / count
            scaler.scale(loss).backward()
            total = total + loss.detach()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        row = {"loss": float(total), "grad_norm": float(norm), "peak_memory_bytes": torch.cuda.max_memory_allocated()}
        rows.append(row | {"step_seconds": time.perf_counter() - started})
    result = works.summary(name, rows)  # its GRPO trains on samples of its own, so only the time can be compared
    yield {key: result[key] for key in result if kind != "grpo" or not key.startswith("first")}


def _dtype() -> torch.dtype:
    return Execution(find_precision("auto", torch.device("cuda"))).dtype


def _given(rows: list[dict[str, Any]]) -> list[Pair]:
    if "prompt_ids" in rows[0]:
        return [(row["prompt_ids"], row[side]) for row in rows for side in ("chosen_ids", "rejected_ids")]
    starts = (row["completion_mask"].index(1) for row in rows)
    return [(row["input_ids"][:start], row["input_ids"][start:]) for row, start in zip(rows, starts, strict=True)]


def _sampled(model: Any, tokenizer: Any, rows: list[dict[str, Any]], objective: dict[str, Any]) -> list[Pair]:
    texts = [row["prompt"] for row in rows for _ in range(objective["group_size"])]
    prompts = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt").to("cuda")
    with torch.autocast("cuda", _dtype()):
        ids = model.generate(**prompts, do_sample=True, top_k=0, max_new_tokens=objective["max_new_tokens"])
    return list(zip(tokenizer(texts).input_ids, ids[:, prompts.input_ids.shape[1] :].tolist(), strict=True))


def _advantages(pairs: list[Pair], group: int) -> Tensor:
    rewards = torch.tensor(odd_tokens([ids for _, ids in pairs])).view(-1, group)
    return ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()


def _logprobs(model: Any, pairs: list[Pair]) -> Tensor:
    """The log-probability of each whole completion."""
    ids = pad_sequence([torch.tensor(prompt + completion) for prompt, completion in pairs], True).cuda()
    labels = pad_sequence([torch.tensor([-100] * len(p) + c) for p, c in pairs], True, -100).cuda()
    with torch.autocast("cuda", _dtype()):
        logits = model(ids, use_cache=False).logits[:, :-1]
    losses = functional.cross_entropy(logits.flatten(0, 1).float(), labels[:, 1:].flatten(), reduction="none")
    return -losses.view(len(pairs), -1).sum(1)
