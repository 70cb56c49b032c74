"""What TRL does not have, against plain loops."""

import math

import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification

import fstep
from fstep import objectives, testing
from fstep.data import Example, Tokens
from fstep.models import heads
from tests.cases import in_turn
from tests.families import VOCABULARY, assert_same_tensors, gradients, plain_model, save_model, target_logprobs
from tests.objectives.variants import build, gradient, moved


def test_smoothed_dpo_with_an_sft_term_and_its_metrics(student):
    model, params, objective = build("dpo-sft", student)
    pairs, policy, reference = testing.ragged_examples("pair"), plain_model(student), plain_model(student)
    policy.load_state_dict(moved(params))
    logprobs = [[target_logprobs(policy, s) for s in pair.sequences] for pair in pairs]
    anchors = torch.tensor([[target_logprobs(reference, s).sum().item() for s in pair.sequences] for pair in pairs])
    chosen, rejected = 0.1 * (torch.stack([torch.stack([s.sum() for s in pair]) for pair in logprobs]) - anchors).T
    margin = chosen - rejected
    terms = (
        (-0.8 * logsigmoid(margin) - 0.2 * logsigmoid(-margin)).mean(),
        -0.7 * torch.cat([p[0] for p in logprobs]).mean(),
    )
    sum(terms).backward()
    actual = gradient(model, moved(params), objective, pairs)
    assert_same_tensors(actual.grads, gradients(policy))
    expected = {"loss/preference": terms[0], "loss/sft": terms[1], "reward/chosen": chosen, "reward/rejected": rejected}
    for name, values in (expected | {"reward/margin": margin, "reward/accuracy": (margin > 0).float()}).items():
        assert actual.metrics[name] == pytest.approx(values.mean().item(), rel=1e-4, abs=1e-6), name


def test_orpo_follows_its_paper(student):
    model, params, objective = build("dpo-orpo", student)
    pairs, policy = testing.ragged_examples("pair"), plain_model(student)
    logprobs = [[target_logprobs(policy, s) for s in pair.sequences] for pair in pairs]
    p = torch.stack([torch.stack([side.mean().exp() for side in pair]) for pair in logprobs])
    odds = p / (1 - p)
    loss = -torch.cat([pair[0] for pair in logprobs]).mean() - 0.3 * logsigmoid((odds[:, 0] / odds[:, 1]).log()).mean()
    loss.backward()
    assert_same_tensors(gradient(model, params, objective, pairs).grads, gradients(policy))


def test_a_pairs_prompt_is_computed_once(student):
    model, _ = fstep.models.load(student)
    batch = model.batch([Example((Tokens([5, 6, 7, 8], [0, 0, 0, 1]), Tokens([5, 6, 7, 9, 4], [0, 0, 0, 1, 1])))])
    assert (len(batch.tokens), len(batch.paths), len(batch.targets)) == (6, 9, 3)


def test_weights_make_a_weighted_mean(student):
    model, params, objective = build("sft", student)
    sequence = Tokens([5, 6, 7, 8], [1, 0.5, 0, 2])
    first, last = target_logprobs(plain_model(student), sequence).tolist()
    actual = gradient(model, params, objective, [Example((sequence,))])
    assert actual.metrics["loss"] == pytest.approx(-(0.5 * first + 2 * last) / 2.5, rel=1e-5)


def test_distillation_takes_real_tokens_of_padded_heads_a_chunk_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setitem(heads.CHUNK_LOGITS, "cpu", 4 * VOCABULARY)
    folders = [save_model(tmp_path / str(pad), seed=pad, vocab_size=VOCABULARY + pad) for pad in (2, 10)]
    model, params, objective = build("distill", *folders)
    examples, peers, losses = testing.ragged_examples(), [plain_model(folder) for folder in folders], []
    for (sequence,) in (example.sequences for example in examples):
        ids, at = torch.tensor(sequence.ids), sequence.targets
        ours, theirs = (peer(ids[None]).logits[0, at - 1, :VOCABULARY] for peer in peers)
        kl = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=z / 2) for z in (theirs, ours)))
        losses.append(kl + 0.3 * torch.nn.functional.cross_entropy(ours, ids[at], reduction="none"))
    (loss := torch.cat(losses).mean()).backward()

    with torch.profiler.profile(record_shapes=True) as profile:
        actual = gradient(model, params, objective, examples, budget=999)
    assert actual.metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same_tensors(actual.grads, gradients(peers[0]))
    assert max(e.input_shapes[0][0] for e in profile.events() if e.name == "aten::_log_softmax") <= 4


@pytest.mark.parametrize(("options", "pad"), in_turn([{}, {"lora": fstep.models.LoraConfig(rank=2)}], [0, 2]))
def test_an_exported_reward_model_scores_as_it_trained(options, pad, tmp_path):
    folder = save_model(tmp_path / "base", pad_token_id=pad)
    model, params = fstep.models.load(folder, head="reward", **options)
    heads = [
        next(
            p
            for name, p in fstep.models.load(folder, head="reward", seed=seed, **options)[1].items()
            if "score" in name
        )
        for seed in (0, 0, 1)
    ]
    assert heads[0].equal(heads[1])
    assert not heads[0].equal(heads[2])
    rows, params = [[5, 6, 7, 2], [5, 6, 9, 9, 9, 2, 4]], moved(params)
    scores = model(params, model.batch([Example(tuple(Tokens(row, [0] * len(row)) for row in rows))])).scores()
    padded = torch.tensor([row + [pad] * (7 - len(row)) for row in rows])
    fstep.models.export(model, params, tmp_path / "export", merge=bool(options))
    peer = AutoModelForSequenceClassification.from_pretrained(tmp_path / "export")
    torch.testing.assert_close(peer(padded).logits[:, 0], scores)
    fstep.models.export(model, params, tmp_path / "export")
    again, same = fstep.models.load(tmp_path / "export", head="reward", seed=3, **options)
    torch.testing.assert_close(again(same, again.batch([Example((Tokens(rows[0], [0] * 4),))])).scores(), scores[:1])


def test_dpo_starts_at_ln_2_and_asks_for_what_it_needs(student):
    model, params = fstep.models.load(student)
    actual = gradient(model, params, objectives.dpo(model, params), testing.ragged_examples("pair"))
    assert actual.metrics["loss"] == pytest.approx(math.log(2))
    with pytest.raises(fstep.InputError, match="needs a reference"):
        objectives.dpo(model)
    with pytest.raises(fstep.InputError, match="takes pairs"):
        gradient(model, params, objectives.dpo(model, params), testing.ragged_examples())


def test_balancing_alone_makes_no_update(tmp_path):
    model, params, objective = build("sft", save_model(tmp_path, "mixtral"))
    assert gradient(model, params, objective, testing.ragged_examples("prompt")).skipped == "no targets"
