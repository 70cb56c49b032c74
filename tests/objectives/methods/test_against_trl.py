"""Loss and gradient beside the installed TRL's, which gets the same token ids as one unsplit batch."""

import pytest
import torch
import trl  # lazy: each trainer takes seconds to import, so the tests import their own
from datasets import Dataset
from transformers import AutoModelForSequenceClassification

import fstep
from fstep import objectives
from tests.families import MIXTURES, assert_same_tensors, gradients, plain_model, save_model
from tests.objectives.variants import DPO_LOSSES, VARIANTS, build, gradient, moved
from tests.runs import make_rows
from tests.tokenizer import small_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")
SIZE = 6


def rows(kind):
    # TRL tokenizes prompt and completion together; a space between them makes that the same.
    return make_rows(kind, SIZE)


def examples(kind):
    return list(fstep.data.load(rows(kind), small_tokenizer()))


def trl_result(trainer_class, config_class, kind, policy, params, tmp_path, reference=None, **options):
    """One step of TRL's own trainer, from `params`."""
    arguments = config_class(
        str(tmp_path / "trl"),
        per_device_train_batch_size=SIZE,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        report_to=[],
        **options,
    )
    trainer = trainer_class(
        model=policy,
        args=arguments,
        train_dataset=Dataset.from_list(rows(kind)),
        processing_class=small_tokenizer(),
        **({"ref_model": reference} if reference else {}),
    )
    policy.load_state_dict(params)
    batch = trainer.data_collator(list(trainer.train_dataset))
    trainer.model.train()
    (loss := trainer.compute_loss(trainer.model, batch)).backward()
    return loss.item(), gradients(policy)


def assert_matches(ours, theirs):
    assert ours.metrics["loss"] == pytest.approx(theirs[0], rel=1e-4)
    assert_same_tensors(ours.grads, theirs[1])


@pytest.mark.parametrize("family", ["llama", *MIXTURES])
def test_sft_and_its_balancing_term(family, tmp_path):
    folder = save_model(tmp_path, family)
    model, params, objective = build("sft", folder)
    theirs = trl_result(trl.SFTTrainer, trl.SFTConfig, "sft", plain_model(folder), params, tmp_path)
    assert_matches(gradient(model, params, objective, examples("sft"), budget=40), theirs)


@pytest.mark.parametrize("loss", [loss for loss in DPO_LOSSES if loss not in ("simpo", "orpo")])
def test_dpo(loss, student, tmp_path):
    model, params, objective = build(f"dpo-{loss}", student)
    options = {key: VARIANTS[f"dpo-{loss}"][1][key] for key in ("beta", "label_smoothing")}
    policy, peers = moved(params, scale=0.01), (plain_model(student), plain_model(student))
    theirs = trl_result(
        trl.DPOTrainer, trl.DPOConfig, "dpo", peers[0], policy, tmp_path, peers[1], loss_type=[loss], **options
    )
    assert_matches(gradient(model, policy, objective, examples("dpo")), theirs)


def test_dpo_with_an_sft_term(student, tmp_path):
    model, params = fstep.models.load(student)
    options = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.7]}
    policy, peers = moved(params), (plain_model(student), plain_model(student))
    theirs = trl_result(trl.DPOTrainer, trl.DPOConfig, "dpo", peers[0], policy, tmp_path, peers[1], **options)
    assert_matches(gradient(model, policy, objectives.dpo(model, params, sft_weight=0.7), examples("dpo")), theirs)


def test_simpo(student, tmp_path):
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    model, params, objective = build("dpo-simpo", student)
    options = {"loss_type": "simpo", "cpo_alpha": 0.0, "beta": 0.3, "label_smoothing": 0.1}
    theirs = trl_result(CPOTrainer, CPOConfig, "dpo", plain_model(student), params, tmp_path, **options)
    assert_matches(gradient(model, params, objective, examples("dpo")), theirs)


def test_orpo_differs_only_in_leaving_the_prompt_out_of_its_sft_term(student, tmp_path):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    model, params = fstep.models.load(student)
    odds, pairs = objectives.dpo(model, loss="orpo", sft_weight=0), examples("dpo")
    whole = [fstep.data.Example((fstep.data.Tokens(ids := e.sequences[0].ids, [1] * len(ids)),)) for e in pairs]
    parts = gradient(model, params, odds, pairs), gradient(model, params, objectives.sft(model), whole)
    loss, grads = trl_result(ORPOTrainer, ORPOConfig, "dpo", plain_model(student), params, tmp_path)
    assert sum(part.metrics["loss"] for part in parts) == pytest.approx(loss, rel=1e-4)
    assert_same_tensors({name: sum(part.grads[name] for part in parts) for name in grads}, grads)


def test_kto(student, tmp_path):
    model, params, objective = build("kto", student)
    # The mismatched pairs follow the order, and TRL shuffles once with its default seed.
    window = list(fstep.data.load(Dataset.from_list(rows("kto")).shuffle(seed=42), small_tokenizer()))
    by_seed = {seed: gradient(model, moved(params, seed), objective, window) for seed in range(6)}
    # One policy whose baseline counts, and one whose baseline is cut off at 0.
    for seed in (pick(by_seed, key=lambda seed: by_seed[seed].metrics["kl"]) for pick in (max, min)):
        policy, peers, options = moved(params, seed), (plain_model(student), plain_model(student)), VARIANTS["kto"][1]
        options = {key: value for key, value in options.items() if key != "kind"}
        theirs = trl_result(trl.KTOTrainer, trl.KTOConfig, "kto", peers[0], policy, tmp_path, peers[1], **options)
        assert_matches(by_seed[seed], theirs)
    assert {result.metrics["kl"] > 0 for result in by_seed.values()} == {False, True}


def test_reward(student, tmp_path):
    model, params, objective = build("reward", student)
    peer = AutoModelForSequenceClassification.from_pretrained(student, num_labels=1)
    theirs = trl_result(
        trl.RewardTrainer, trl.RewardConfig, "reward", peer, params, tmp_path, center_rewards_coefficient=0.1
    )
    assert_matches(gradient(model, params, objective, examples("reward")), theirs)


@pytest.mark.parametrize(
    ("options", "beta"),
    [({}, 0.0), ({"divergence": "reverse_kl"}, 1.0), ({"divergence": "jsd", "jsd_weight": 0.3}, 0.3)],
)
def test_distillation(options, beta, student, teacher):
    """TRL's trainer samples its own completions, so this calls its loss on ours."""
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    sequences, peers = [e.sequences[0] for e in examples("sft")], (plain_model(student), plain_model(teacher))
    ids, mask = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(getattr(s, part)) for s in sequences], batch_first=True)
        for part in ("ids", "weights")
    )
    hidden = [peer.model(ids).last_hidden_state[:, :-1] for peer in peers]
    heads = peers[0].lm_head.weight, peers[1].lm_head.weight.detach()
    loss, *_ = _chunked_divergence_loss(
        hidden[0], hidden[1].detach(), *heads, mask[:, 1:].long(), beta, temperature=2.0
    )
    loss.backward()
    model, params = fstep.models.load(student)
    objective = objectives.distill(model, *fstep.models.load(teacher), temperature=2.0, **options)
    assert_matches(gradient(model, params, objective, examples("sft")), (loss.item(), gradients(peers[0])))
