"""Unsloth's side of each work. It must be imported before transformers, so it runs as a program of its own."""

import importlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fstep.gpu_check import works
from fstep.gpu_check.check import Result


def timed(folder: Path, name: str, settings: dict[str, Any]) -> Iterator[Result]:
    command = [sys.executable, "-m", __name__, str(folder), name, json.dumps(settings)]
    environment = os.environ | {"UNSLOTH_DISABLE_STATISTICS": "1"}
    # It writes its generated code to the working folder.
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise ChildProcessError(done.stderr[-4000:])
    yield json.loads(done.stdout.splitlines()[-1])


def _train(folder: Path, name: str, settings: dict[str, Any]) -> Result:
    """With Unsloth's own dtypes: it trains whole weights in 16 bits, where fstep and TRL hold them in fp32."""
    loader = importlib.import_module("unsloth").FastLanguageModel
    from fstep.gpu_check import trl_peer

    job = trl_peer.job_of(name, folder, settings)
    config = job["config"]
    lora = config.get("lora")
    recompute = "unsloth" if settings["gradient_checkpointing"] else False
    model, tokenizer = loader.from_pretrained(
        config["model"]["name"],
        max_seq_length=config["data"]["max_length"],
        load_in_4bit=False,
        full_finetuning=not lora,
        use_gradient_checkpointing=recompute,
    )
    if lora:
        rank = lora["rank"]
        model = loader.get_peft_model(model, r=rank, lora_alpha=2 * rank, use_gradient_checkpointing=recompute)
    job["settings"] |= {"optim": "adamw_torch_fused", "max_length": config["data"]["max_length"]}
    trainer_class, arguments = trl_peer.trainer(job)
    trainer_class(model=model, processing_class=tokenizer, **arguments).train()
    return works.summary(name, trl_peer.logged(job))


if __name__ == "__main__":
    print("\n" + json.dumps(_train(Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]))))
