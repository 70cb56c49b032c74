"""fstep's server on loopback in this process, and what transformers answers."""

import contextlib
import threading
from types import SimpleNamespace

import openai
import torch

import fstep
from fstep.objectives.rl.rollout import NO_DATA
from fstep.serving import http, listening, protocol
from fstep.serving.choices import Call
from fstep.serving.prompts import Prompter
from fstep.serving.scheduler import Scheduler


def scheduler_of(folder, **options):
    model, params = fstep.models.load(folder, **options)
    return Scheduler(model, params, Prompter(model, NO_DATA, ()))


@contextlib.contextmanager
def serving(scheduler, key=None):
    listener, over = listening.listen("127.0.0.1", 0), threading.Event()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"

    def compute():
        while not over.is_set():
            scheduler.step(0.02)

    thread = threading.Thread(target=compute, daemon=True)
    with http.Server(listener, "tiny", scheduler.prompter.answers, {"": http.Door(key, scheduler.submit)}).running():
        thread.start()
        try:
            with openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0, timeout=60) as client:
                yield SimpleNamespace(url=url, client=client, scheduler=scheduler)
        finally:
            over.set()
            thread.join()


def submit(scheduler, prompt, **fields):
    """A completion's call, and the list that its deltas go to."""
    deltas = []
    request = protocol.from_fields({"prompt": prompt, "temperature": 0} | fields, protocol.TextRequest)
    scheduler.submit(call := Call(request, deltas.append))
    return call, deltas


def finish(scheduler):
    while not scheduler.is_idle:
        scheduler.step()


def tokens_of(deltas):
    return [draw.token for delta in deltas for draw in delta.draws]


@torch.no_grad()
def greedy(peer, ids, limit):
    """transformers' tokens."""
    given = torch.tensor([ids])
    options = {"do_sample": False, "max_new_tokens": limit, "eos_token_id": 2, "pad_token_id": 0, "use_cache": False}
    return peer.generate(given, attention_mask=torch.ones_like(given), **options)[0, len(ids) :].tolist()
