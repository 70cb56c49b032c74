"""Requests come and go between any two steps, and none changes another's answer."""

import random

import pytest
import torch

from fstep.models import decoding, slots
from fstep.serving import scheduler as scheduling
from fstep.serving.protocol import ApiError
from tests.cases import full
from tests.families import FAMILIES, HYBRIDS, MIXTURES, PADDED, plain_model, save_family, save_model
from tests.serving.served import finish, greedy, scheduler_of, submit, tokens_of

QUICK = ("llama", "gemma2", "qwen3_5", "bloom")


def crowd(scheduler, seed, count=9):
    """Prompts that share starts, or go on from an earlier answer, at random moments. Returns each with its deltas."""
    generator, asked = random.Random(seed), []
    system = [generator.randrange(3, 300) for _ in range(50)]
    for _ in range(count):
        ended = [ids + tokens_of(deltas) for ids, _, deltas in asked if deltas]
        start = generator.choice([[], system, system, *ended[-2:]])
        ids = start + [generator.randrange(3, 300) for _ in range(generator.choice([1, 7, 45]))]
        limit = generator.choice([1, 4, 12])
        asked.append((ids, limit, submit(scheduler, ids, max_tokens=limit)[1]))
        for _ in range(generator.choice([0, 0, 1, 5])):
            scheduler.step()
    finish(scheduler)
    return asked


@pytest.mark.parametrize("family", [f if f in QUICK else full(f) for f in (*FAMILIES, *MIXTURES, *HYBRIDS, *PADDED)])
def test_greedy_answers_among_others_equal_transformers(family, tmp_path):
    folder = (save_model if family in FAMILIES | MIXTURES else save_family)(tmp_path, family)
    peer, scheduler = plain_model(folder), scheduler_of(folder)
    for ids, limit, deltas in crowd(scheduler, 0):
        assert tokens_of(deltas) == greedy(peer, ids, limit)


@pytest.mark.parametrize("family", ["llama", full("qwen3_5"), full("lfm2")])
def test_recorded_steps_give_the_same_answers_as_rows_come_and_go(family, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_RECORDED_WIDTH", 0)
    folder = (save_model if family in FAMILIES else save_family)(tmp_path, family)
    peer, scheduler = plain_model(folder), scheduler_of(folder)
    for ids, limit, deltas in crowd(scheduler, 1, 14):
        assert tokens_of(deltas) == greedy(peer, ids, limit)
    assert scheduler._passes._replays._possible


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def test_requests_that_wait_together_take_one_pass_a_token_and_compute_their_shared_start_once(folder, monkeypatch):
    scheduler, rows = scheduler_of(folder), []
    runner = type(scheduler._model.capabilities.packed)
    run = runner.run
    monkeypatch.setattr(
        runner, "run", lambda self, call, ids, *rest: rows.append(len(ids)) or run(self, call, ids, *rest)
    )
    system = list(range(10, 70))
    for n in range(4):
        submit(scheduler, [*system, 100 + n], max_tokens=3)
    finish(scheduler)
    call, _ = submit(scheduler, [*system, 200, 201], max_tokens=1)
    finish(scheduler)
    assert (rows, call.cached_tokens) == ([60 + 4, 4, 4, 2], 60)


def test_where_memory_is_short_the_newest_wait_and_all_get_their_answers(folder):
    scheduler, peer, busy = scheduler_of(folder), plain_model(folder), []
    per_token = 4 * scheduler._model.capabilities.cached_per_token
    scheduler._passes.room = room = 3.3 * (160 + 32) * per_token / slots._CACHE_SHARE  # three short ones, or two longer
    asked = [(ids := list(range(3 + n, 123 + n)), submit(scheduler, ids, max_tokens=50)[1]) for n in range(5)]
    while not scheduler.is_idle:
        scheduler.step()
        busy.append(sum(bool(job.slot) for job in scheduler._jobs))
        assert scheduler._slots._cache.bytes <= slots._CACHE_SHARE * room
    assert busy[0] == max(busy) == 3 > busy[20]
    assert all(tokens_of(deltas) == greedy(peer, ids, 50) for ids, deltas in asked)


def test_a_seed_gives_one_answer_alone_or_among_others_and_no_seed_gives_many(folder):
    scheduler = scheduler_of(folder)

    def answers(*requests):
        calls = [submit(scheduler, [5, 6], **{"temperature": 1, "max_tokens": 8} | request) for request in requests]
        finish(scheduler)
        return [tokens_of(deltas) for _, deltas in calls]

    (alone,) = answers({"seed": 3})
    *others, among = answers({}, {"top_k": 5}, {"seed": 4}, {}, {"seed": 3})
    assert among == alone
    assert len({tuple(tokens) for tokens in (alone, *others)}) == 5


def test_draws_follow_the_models_distribution_within_top_k(folder):
    scheduler = scheduler_of(folder)
    calls = [submit(scheduler, [5], temperature=0.5, top_k=3, n=128, max_tokens=1, seed=n) for n in range(6)]
    finish(scheduler)
    drawn = torch.tensor([token for _, deltas in calls for token in tokens_of(deltas)])
    logits, likeliest = plain_model(folder)(torch.tensor([[5]])).logits[0, -1].detach().topk(3)
    shares = (drawn == likeliest[:, None]).float().mean(1)
    assert shares.sum() == pytest.approx(1)
    torch.testing.assert_close(shares, (logits / 0.5).softmax(0), atol=0.06, rtol=0)


def test_a_full_queue_turns_requests_away_until_it_has_room(folder, monkeypatch):
    monkeypatch.setattr(scheduling, "MOST_WAITING", 3)
    scheduler = scheduler_of(folder)
    submit(scheduler, [5], n=2, max_tokens=1)
    with pytest.raises(ApiError, match="Too many") as refusal:
        submit(scheduler, [5], n=2)
    finish(scheduler)
    submit(scheduler, [5], n=3)
    assert refusal.value.status == 429
