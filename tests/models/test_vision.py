"""Pictures in a forest, against a plain loop with the model's own processor."""

import functools

import attrs
import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import CONFIG_MAPPING, LlavaModel

import fstep
from fstep.data import Example, Tokens
from fstep.errors import InputError
from fstep.hf.pretrained import open_pretrained
from fstep.models import vision
from tests.pictures import FAMILIES, OPTIONS, saved
from tests.sweeps import published, seeing

QUICK = ("qwen2_5_vl", "gemma3")
EVERY = [pytest.param(f, marks=() if f in QUICK else pytest.mark.full) for f in (*FAMILIES, "qwen3_vl")]


@functools.cache
def loaded(family, **options):
    return fstep.models.load(saved(family), **OPTIONS, **options)


@functools.cache
def peer_of(family):
    return seeing.Peer(saved(family))


def gradient(objective, model, params, rows, budget=None):
    microbatches = model.microbatches(fstep.data.load(rows, model.tokenizer), budget)
    return fstep.accumulate(objective).gradient(fstep.init(params, fstep.optim.SGD(lr=0.1)), microbatches)


def assert_matches(found, peer, loss):
    assert float(found.metrics["loss"]) == pytest.approx(loss.item(), rel=1e-5)
    assert {name: error for name, error in peer.errors(loss, found.grads) if error > 1e-4} == {}


@pytest.mark.parametrize("family", EVERY)
@pytest.mark.parametrize("budget", [1, 10_000])
@pytest.mark.filterwarnings("ignore:An example that is over the budget runs whole")
def test_sft_matches_a_plain_loop_on_the_packed_path(family, budget):
    (model, params), peer = loaded(family, train_vision="all"), peer_of(family)
    assert model.path == "packed"
    assert_matches(gradient(fstep.objectives.sft(model), model, params, seeing.chats(), budget), peer, peer.sft())


@pytest.mark.parametrize("family", EVERY)
@pytest.mark.parametrize("budget", [pytest.param(1, marks=pytest.mark.full), 10_000])
def test_dpo_matches_a_plain_loop(family, budget):
    (model, params), peer = loaded(family, train_vision="all"), peer_of(family)
    reference, other = {name: 0.97 * param for name, param in params.items()}, seeing.Peer(saved(family))
    other.model.load_state_dict(reference, strict=False)
    loss = -logsigmoid(0.1 * (peer.margins() - other.margins().detach())).mean()
    objective = fstep.objectives.dpo(model, reference, beta=0.1)
    assert_matches(gradient(objective, model, params, seeing.pairs(), budget), peer, loss)


@pytest.mark.parametrize("options", [{"packed": False}, pytest.param({"recompute": True}, marks=pytest.mark.full)])
def test_the_plain_path_and_recomputation_match_too(options):
    (model, params), peer = loaded("qwen2_5_vl", train_vision="all", **options), peer_of("qwen2_5_vl")
    assert_matches(gradient(fstep.objectives.sft(model), model, params, seeing.chats()), peer, peer.sft())


@pytest.mark.parametrize(("family", "change"), [("qwen2_5_vl", {"offsets": None}), ("gemma3", {"reach": {}})])
def test_the_probe_sends_pictures_to_the_plain_path_if_positions_or_masks_are_lost(family, change, monkeypatch):
    encode = vision.encode
    monkeypatch.setattr(vision, "encode", lambda *arguments: encode(*arguments)._replace(**change))
    (model, params), peer = fstep.models.load(saved(family), **OPTIONS), peer_of(family)
    assert model.path.startswith("packed; plain with pictures")
    assert_matches(gradient(fstep.objectives.sft(model), model, params, seeing.chats()), peer, peer.sft())


@pytest.mark.parametrize("train_vision", [None, "all"])
def test_each_distinct_picture_goes_through_the_tower_once(train_vision, monkeypatch):
    model, params = loaded("gemma3", train_vision=train_vision)
    batch = model.batch(fstep.data.load(seeing.pairs(), model.tokenizer))
    encode = vision.encode
    passes = []
    monkeypatch.setattr(vision, "encode", lambda *arguments: passes.append(1) or encode(*arguments))
    model(params, batch)
    assert len(passes) == 3
    model(params, batch)  # a frozen tower's output serves a reference too
    assert len(passes) == (6 if train_vision else 3)
    assert any("vision_tower" in name for name in params) == bool(train_vision)


def test_the_same_words_share_up_to_their_pictures_and_the_same_picture_shares_beyond():
    model, _ = loaded("gemma3", train_vision="all")
    first, other_picture, other_words, *_ = fstep.data.load(seeing.chats(), model.tokenizer)
    ((start, end, _),) = first.sequences[0].media
    assert model.batch([first, other_picture]).spans[1].shared == start
    assert model.batch([first, other_words]).spans[1].shared > end


def test_the_budget_counts_the_towers_work():
    model, _ = loaded("gemma3", train_vision="all")
    examples = fstep.data.load(seeing.chats(), model.tokenizer)[:2]
    nodes, ((start, end, _),) = len(model.batch(examples).tokens), examples[0].sequences[0].media
    work = int(2 * (end - start) * model.capabilities.vision.cost)
    assert work > 1
    assert [len(model.microbatches(examples, nodes + more)) for more in (work - 1, work + 1)] == [2, 1]


@pytest.mark.parametrize("family", EVERY)
@pytest.mark.parametrize("packed", [True, pytest.param(False, marks=pytest.mark.full)])
def test_greedy_sampling_gives_what_the_models_own_forward_gives(family, packed):
    (model, params), peer = loaded(family, train_vision="all", **({} if packed else {"packed": False})), peer_of(family)
    rows = [{"prompt": row["prompt"], "images": row["images"]} for row in seeing.pairs()[2:]]
    prompts = [example.sequences[0] for example in fstep.data.load(rows, model.tokenizer, kinds=["prompt"])]
    drawn = fstep.models.sample(model, params, prompts, 2, fstep.models.Decoding(6, temperature=0), fstep.Key(0))
    for row, (tokens, again) in zip(rows, drawn, strict=True):
        inputs = peer.inputs(row["prompt"], row["images"], prompt=True)
        own = peer.model.generate(**inputs, max_new_tokens=6, min_new_tokens=6, do_sample=False, eos_token_id=None)
        assert tokens == again == own[0, -6:].tolist()


@pytest.mark.parametrize("options", [{}, {"packed": False}])
def test_a_sampled_placeholder_stands_for_no_picture(options):
    model, params = loaded("qwen2_5_vl", train_vision="all", **options)
    (tokens,) = fstep.data.load(seeing.chats(), model.tokenizer)[0].sequences
    longer = Tokens([*tokens.ids, model.capabilities.vision.placeholder, 5], [*tokens.weights, 1, 1], tokens.media)
    with torch.no_grad():
        short, long = (model(params, model.batch([Example((each,))])).logprobs() for each in (tokens, longer))
    torch.testing.assert_close(long[:-2], short)


EMBEDS_PADDING = pytest.mark.xfail(strict=True, reason="its forward embeds padding for a placeholder that it sees")


@pytest.mark.full
@pytest.mark.parametrize("family", [pytest.param(f, marks=EMBEDS_PADDING if f == "gemma4" else ()) for f in FAMILIES])
def test_a_sampled_placeholder_is_the_same_token_on_both_paths(family):
    logprobs = []
    for model, params in loaded(family, train_vision="all"), loaded(family, train_vision="all", packed=False):
        (tokens,) = fstep.data.load(seeing.chats(), model.tokenizer)[0].sequences
        longer = Tokens([*tokens.ids, model.capabilities.vision.placeholder, 5], [*tokens.weights, 1, 1], tokens.media)
        logprobs.append(model(params, model.batch([Example((longer,))])).logprobs())
    torch.testing.assert_close(*logprobs, rtol=1e-4, atol=1e-4)


def test_a_model_that_was_loaded_for_text_refuses_a_picture_and_so_does_one_with_another_processor():
    model, params = loaded("qwen2_5_vl", train_vision="all")
    examples = fstep.data.load(seeing.chats(), model.tokenizer)[:1]
    blind = attrs.evolve(model, capabilities=attrs.evolve(model.capabilities, vision=None))
    with pytest.raises(InputError, match="pictures=True"):
        blind({name: p for name, p in params.items() if "visual" not in name}, blind.batch(examples))
    size = {"size": {"shortest_edge": 64, "longest_edge": 256}}
    other, its_params = fstep.models.load(saved("qwen2_5_vl"), **OPTIONS, processor=size)
    with pytest.raises(InputError, match="other tokens than its example has"):
        other(its_params, other.batch(examples))


def test_a_picture_that_is_made_of_the_language_models_embeddings_trains_them_under_frozen_towers(monkeypatch):
    """So do Apertus and Gemma 3n, which need torchvision. Here LLaVA adds a row of its table to each feature."""
    stock = LlavaModel.get_image_features

    def with_a_row(self, *args, **kwargs):
        found = stock(self, *args, **kwargs)
        found.pooler_output = [x + self.get_input_embeddings()(torch.tensor(5)) for x in found.pooler_output]
        return found

    monkeypatch.setattr(LlavaModel, "get_image_features", with_a_row)
    (model, params), peer = fstep.models.load(saved("llava"), **OPTIONS), seeing.Peer(saved("llava"))
    assert model.path == "packed"
    for _ in range(2):
        assert_matches(gradient(fstep.objectives.sft(model), model, params, seeing.chats()), peer, peer.sft())
        params = {name: 0.9 * param for name, param in params.items()}
        peer.model.load_state_dict(params, strict=False)


@pytest.mark.full
def test_a_model_whose_positions_need_the_attention_mask_is_given_it():
    (model, params), peer = loaded("qwen2_5_omni_thinker"), peer_of("qwen2_5_omni_thinker")
    assert_matches(gradient(fstep.objectives.sft(model), model, params, seeing.chats()), peer, peer.sft())


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("mllama", "takes no pictures here: it reads them by cross-attention"),
        ("git", "names no token that stands for one"),
        ("blip-2", "cannot run on tokens alone: it needs pixel_values"),
        ("pix2struct", "is an encoder-decoder model"),
        ("shieldgemma2", "is a classifier of pictures"),
    ],
)
def test_a_kind_that_cannot_train_on_pictures_is_refused_without_its_weights(tmp_path, family, cause):
    CONFIG_MAPPING[family]().save_pretrained(tmp_path)
    published.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=cause):
        fstep.models.load(tmp_path, **OPTIONS)
    if family == "mllama":
        tokenizer = open_pretrained(str(tmp_path)).tokenizer
        with pytest.raises(InputError, match=cause):
            fstep.data.load(seeing.chats(), tokenizer)


def test_a_text_model_refuses_the_keys_for_pictures():
    for options in {"pictures": True}, {"train_vision": "all"}, {"processor": {"size": 4}}:
        with pytest.raises(InputError, match=r"takes no pictures|takes none"):
            fstep.testing.tiny_model(**options)


@pytest.mark.full
@pytest.mark.parametrize("family", ["idefics3", "qwen3_5", "gemma3"])
@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"quantize": "nf4", "train_vision": "projector"}])
def test_adapters_train_in_bf16_and_on_four_bits(family, options):
    model, params = fstep.models.load(saved(family), **OPTIONS, **options, lora=fstep.models.LoraConfig(rank=2))
    found = gradient(fstep.objectives.sft(model), model, params, seeing.chats())
    assert model.path == "packed"
    assert float(found.metrics["loss"]) == pytest.approx(peer_of(family).sft().item(), rel=0.03)
    assert all(grad.any() for name, grad in found.grads.items() if "lora_A" not in name)
