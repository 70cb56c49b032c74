"""Behaviour that surprises users, each with the sentence of the docs that warns of it."""

import re

import torch.distributed as dist
from torch.distributed import distributed_c10d, run

import fstep
from fstep.models import Decoding, sample
from tests.runs import ROOT

DOCS = " ".join(word for page in ROOT.glob("docs/*.md") for word in page.read_text().split())


def test_torchrun_does_not_forward_sigusr1():
    assert "SIGUSR1" not in run.get_args_parser().get_default("signals_to_handle")
    assert re.search("SIGUSR1.{0,200}--signals-to-handle", DOCS)


def test_a_silent_rank_is_noticed_at_the_timeout_of_the_mixed_backend_and_not_at_nccls():
    timeout = distributed_c10d._get_default_timeout(dist.Backend("cpu:gloo,cuda:nccl"))
    assert re.search(f"timeout.{{0,20}} {timeout.seconds // 60} minutes", DOCS)


def test_a_bare_decoding_does_not_stop_at_eos():
    model, params = fstep.testing.tiny_model()
    eos, count = model.tokenizer.eos_token_id, 400
    (bare,) = sample(model, params, [[5]], count, Decoding(4, temperature=9), fstep.Key(0))
    assert ({len(tokens) for tokens in bare}, any(eos in tokens[:3] for tokens in bare)) == ({4}, True)
    assert re.search(r"`Decoding\(4\)` does not stop at EOS", DOCS)
