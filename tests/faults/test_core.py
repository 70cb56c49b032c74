"""Ordinary code on the core gives the right result, or an error that says what to write."""

import ast
import copy
import random
import re
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import transformers
import yaml
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import fstep
from fstep import Loss, Sum, accumulate, optim, testing
from fstep.data import Example, Tokens
from tests.runs import ROOT, assert_same_run, call, make_config, settings, stop_at

X = torch.tensor([1.0, 2.0, 6.0])


def start(**options):
    return fstep.init({"w": torch.tensor(1.0)}, optim.SGD(0.5, momentum=0.9), **options)


def linear(params, x):
    return Sum((params["w"] * x).sum(), len(x))


def combining(combine):
    return accumulate(lambda params, x: combine(linear(params, x), linear(params, x[:1] * 10)))


@pytest.mark.parametrize(
    "combine",
    [
        lambda ce, kl: ce + 0.1 * kl,
        lambda ce, kl: 0.5 * (ce + kl),
        lambda ce, kl: sum([ce, kl]),
        lambda ce, kl: ce - 0.1 * kl,
        lambda ce, kl: ce + kl.total,
        lambda ce, kl: kl.total + ce,
        lambda ce, kl: Loss({"both": ce + kl}),
    ],
)
def test_adding_two_terms_is_an_error_that_names_loss(combine):
    with pytest.raises(fstep.InputError, match=r"fstep\.Loss\("):
        combining(combine)(start(), [X])


def test_a_metric_may_be_pooled():
    step = combining(lambda a, b: Loss({"a": a}, metrics={"both": a + b}))
    assert step(start(), [X])[1]["both"] == (9 + 10) / (3 + 1)


def test_both_ways_out_that_the_error_names_work():
    with pytest.raises(fstep.InputError) as error:
        combining(lambda a, b: a + b)(start(), [X])
    several, pooled = re.findall(r"return (.*?\))\.(?: |$)", str(error.value))
    for advice, expected in ((several, 9 / 3 + 0.1 * 10 / 1), (pooled, (9 + 10) / (3 + 1))):
        gradient = combining(eval(f"lambda a, b: {advice}")).gradient(start(), [X])
        assert gradient.grads["w"] == pytest.approx(expected)


SIZES = {"vocab_size": 30, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "max_relative_positions": 2}
ENCODERS = {
    "bert": ("bert", {"attn_implementation": "eager"}),
    "bert-sdpa": ("bert", {"attn_implementation": "sdpa"}),
    "mpnet": ("mpnet", {}),
    "deberta": ("deberta-v2", {}),
    # Its table of relative positions goes through dropout, and has as many rows as the whole window.
    "deberta-v3": ("deberta-v2", {**RELATIVE, "norm_rel_ebd": "layer_norm"}),
}
ROWS = list(enumerate(torch.arange(2, 24).split([3, 9, 4, 6])))


def padded(rows):
    ids, tokens = zip(*rows, strict=True)
    return torch.tensor(ids), pad_sequence(list(tokens), batch_first=True)


def encoder(name, training=True, checkpointed=False):
    family, options = ENCODERS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **options, initializer_range=0.5)
    module = transformers.AutoModel.from_config(config).train(training)
    if checkpointed:
        module.gradient_checkpointing_enable()
    params, forward = fstep.functional(module)

    def loss_fn(params, batch, context):
        ids, tokens = batch
        hidden = forward(params, tokens, attention_mask=tokens > 0, key=context.key, ids=ids).last_hidden_state
        return Sum(hidden[tokens > 0][:, 0].square().sum(), (tokens > 0).sum())

    return loss_fn, params


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ENCODERS)
def test_keyed_masks_do_not_depend_on_the_padding(name):
    loss_fn, params = encoder(name)
    step, state = accumulate(loss_fn), fstep.init(params, optim.SGD(0.1))
    whole = step.gradient(state, [padded(ROWS)])
    parts = step.gradient(state, [padded(ROWS[:1]), padded(ROWS[1:2]), padded(ROWS[2:])])
    torch.testing.assert_close(parts.grads, whole.grads, rtol=1e-3, atol=1e-4)
    assert whole.metrics["loss"] != pytest.approx(step.evaluate(state, [padded(ROWS)])["loss"])


@pytest.mark.parametrize(
    "edit",
    [
        "state.params['w'] = X",
        "state.params.update(w=X)",
        "del state.params['w']",
        "state.extra['seen'].append(1)",
        "state.extra['seen'] += [1]",
        "state.extra['pair'][0]['n'] = 1",
        "state.opt_state['w'].clear()",
    ],
)
@pytest.mark.parametrize("loaded", [False, True])
def test_editing_a_state_is_an_error_that_names_with_params(edit, loaded, tmp_path):
    first = start(extra={"seen": [0], "pair": ({"n": 0}, 0)})
    state = accumulate(linear)(first, [X])[0]
    if loaded:
        fstep.save(state, tmp_path)
        state = fstep.load(tmp_path)
    with pytest.raises(TypeError, match="with_params"):
        exec(edit)
    assert first.extra == state.extra == {"seen": [0], "pair": ({"n": 0}, 0)}


def test_the_ways_out_that_a_read_only_state_names_work():
    state = start(extra={"seen": [0]})
    edited = copy.deepcopy(state.extra)
    edited["seen"].append(1)
    changed = state.with_params({**state.params, "w": torch.tensor(4.0)}).with_extra(edited)
    after, metrics = accumulate(linear)(changed, [X])
    assert (metrics["loss"], after.params["w"], after.extra) == (4 * 3, 4 - 0.5 * 3, {"seen": [0, 1]})
    assert (state.params["w"], state.extra) == (1, {"seen": [0]})


def test_an_operator_that_has_changed_a_weight_in_place_says_so():
    state = start()
    with pytest.raises(TypeError, match="has already changed the tensor at 'w' in place"):
        state.params["w"] += 1
    assert state.params["w"] == 2


def test_a_states_dicts_and_lists_mix_with_plain_ones_in_pytrees_and_yaml():
    state = start(extra={"seen": [1, {"n": 2}]})
    grads = accumulate(linear).gradient(state, [X]).grads
    assert tree_map(torch.sub, state.params, grads) == {"w": 1 - 3}
    assert tree_map(torch.sub, grads, state.params) == {"w": 3 - 1}
    assert tree_map(max, state.extra, {"seen": [5, {"n": 0}]}) == {"seen": [5, {"n": 2}]}
    assert torch.func.jvp(lambda params: 2 * params["w"], (state.params,), (grads,))[1] == 2 * 3
    assert yaml.safe_load(yaml.safe_dump(state.extra)) == {"seen": [1, {"n": 2}]}


def test_editing_a_tensor_of_extra_in_place_leaves_the_state_before_the_step():
    first = start(extra={"ema": torch.zeros(2), "counts": np.zeros(2)})
    second = accumulate(linear)(first, [X])[0]
    second.extra["ema"].add_(1)
    second.extra["counts"][:] = 1
    assert first.extra["ema"].tolist() == first.extra["counts"].tolist() == [0, 0]


@pytest.mark.parametrize("edit", ["context.extra.append(1)", "context.stats['n'] = 0"])
def test_a_loss_function_cannot_edit_its_context(edit):
    def loss_fn(params, x, context):
        exec(edit)
        return linear(params, x)

    with pytest.raises(TypeError, match="read-only"):
        accumulate(loss_fn, measure=lambda params, x: {"n": len(x)})(start(extra=[]), [X])


def test_the_tensors_that_a_callback_keeps_are_not_overwritten(tmp_path):
    kept, copies = [], []

    def keep(info):
        params, slots = info.state.params, info.state.opt_state["model.norm.weight"]
        kept.append([params["model.norm.weight"], params["lm_head.weight"].detach()[0], slots["exp_avg"]])
        copies.append([tensor.clone() for tensor in kept[-1]])

    file = make_config(tmp_path)
    call(settings(file, tmp_path / "run"), callbacks=[keep])
    assert not copies[0][0].equal(copies[1][0])
    torch.testing.assert_close(kept, copies, rtol=0, atol=0)


def test_a_prepare_that_draws_from_the_global_generators_resumes_exactly(tmp_path):
    def subsampled(model):
        def prepare(params, window, key):
            chosen = [window[index] for index in torch.randperm(len(window))[:2]]
            weight = random.random() + np.random.rand()
            yield [Example(example.sequences, example.id, {"weight": weight}) for example in chosen]

        def loss(prediction, batch, context):
            return Sum(-prediction.logprobs().sum() * batch.examples[0].fields["weight"], len(batch.targets))

        return fstep.objectives.objective(model, loss, prepare=prepare)

    file = make_config(tmp_path)
    unbroken, run = (settings(file, tmp_path / name, eval={"fraction": 0.3}) for name in ("unbroken", "run"))
    call(unbroken, objective=subsampled)
    call(run, objective=subsampled, callbacks=[stop_at(1)])
    call(run, objective=subsampled)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize(("library", "draw"), [("Python", random.random), ("numpy", np.random.rand)])
def test_a_loss_functions_draws_from_python_and_numpy_are_seeded_too(library, draw):
    step = accumulate(lambda params, x: linear(params, x) * draw())
    assert step(start(), [X])[1] == step(start(), [X])[1] != step(start(seed=1), [X])[1]
    with pytest.warns(fstep.SplitWarning, match=library):
        step(start(), X.split(2))


def what_ranks_notice():
    """For each way in which the second rank's examples differ, whether a step refused them."""
    mesh = fstep.parallel.Mesh()
    model, params = testing.tiny_model(mesh=mesh)
    step, state = accumulate(fstep.objectives.sft(model)), fstep.init(params, optim.SGD(0.1), mesh=mesh)
    tokens, rank = Tokens([4, 5, 6], [0, 1, 1]), mesh.rank
    windows = {
        "number": Example((tokens,), fields={"advantage": 0.5 + rank}),
        "list": Example((tokens,), fields={"old": [0.5, rank]}),
        "tensor": Example((tokens,), fields={"old": torch.tensor([0.5, rank])}),
        "weights": Example((Tokens([4, 5, 6], [0, rank, 1]),)),
        "origin": Example((tokens,), fields={"old": [0.5, None], "set": {"a", "b"}}, origin=f"/host{rank}/rows:1"),
    }
    refused = set()
    for name, example in windows.items():
        for cut, microbatches in enumerate((model.microbatches([example] * 2), [model.batch([example])] * 2)):
            try:
                step(state, microbatches)
            except fstep.InputError as error:
                refused.add((name, cut, "different microbatches" in str(error)))
    return refused


def test_ranks_whose_examples_differ_only_in_fields_or_weights_get_the_error_for_different_windows(groups):
    expected = {(name, cut, True) for name in ("number", "list", "tensor", "weights") for cut in (0, 1)}
    assert groups(2).call(what_ranks_notice) == [expected] * 2


def test_the_kit_passes_sft_with_the_pad_token_in_a_context():
    model, params = testing.tiny_model()
    pad = model.tokenizer.pad_token_id
    examples = [Example((Tokens([5, pad, pad, *range(6, 8 + n)], [0] * 3 + [1] * (2 + n)),), n) for n in range(3)]
    testing.check(fstep.objectives.sft(model), params, examples, model.batch)


def padded_even_if_empty(rows):
    return padded(rows) if rows else (torch.zeros(0, dtype=torch.long), torch.zeros(0, 0, dtype=torch.long))


@pytest.mark.parametrize(("training", "collate"), [(True, padded), (False, padded), (False, padded_even_if_empty)])
def test_the_kit_passes_bert_which_takes_no_empty_batch(training, collate):
    loss_fn, params = encoder("bert-sdpa", training)
    testing.check(loss_fn, params, ROWS, collate)


def test_the_dropout_inside_torchs_own_attention_is_keyed():
    torch.manual_seed(0)
    params, forward = fstep.functional(nn.TransformerEncoderLayer(4, 2, 8, dropout=0.3, batch_first=True))

    def loss_fn(params, batch, context):
        ids, tokens = batch
        x = (tokens[..., None] * torch.arange(1, 5)).sin()
        hidden = forward(params, x, src_key_padding_mask=tokens == 0, key=context.key, ids=ids)
        return Sum(hidden[tokens > 0][:, 0].square().sum(), (tokens > 0).sum())

    step, state = accumulate(loss_fn), fstep.init(params, optim.SGD(0.1))
    with warnings.catch_warnings(action="error"):
        parts = step.gradient(state, [padded([row]) for row in ROWS])
    torch.testing.assert_close(parts.grads, step.gradient(state, [padded(ROWS)]).grads)


class Blocks(nn.Module):
    """Two blocks, one with another inside, which are checkpointed unless `reentrant` is None."""

    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.first = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3))
        self.block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Tanh())

    def run(self, block, x):
        return block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)

    def forward(self, x):
        return self.run(lambda x: self.first(self.run(self.block, x)), self.run(self.block, self.first(x)))


FEATURES = torch.arange(24.0).view(6, 4).sin()
IDS = torch.arange(6)


@pytest.mark.filterwarnings("ignore::fstep.SplitWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_neither_a_modules_gradient_nor_its_buffers(reentrant):
    def after_a_step(module):
        params, forward = fstep.functional(module)

        def loss_fn(params, ids, context):
            derived = {name: param.sin() for name, param in params.items()}
            first = forward(params, FEATURES[ids], key=context.key, ids=ids, buffers=context.extra)
            second = forward(derived, FEATURES[ids], key=context.key.fold("second"), ids=ids)
            return Sum((first - second).square().sum(), len(ids))

        params = {name: torch.arange(param.numel()).cos().view_as(param) for name, param in params.items()}
        state = fstep.init(params, optim.SGD(0.1), extra=dict(module.named_buffers()))
        state = accumulate(loss_fn)(state, IDS.split(3))[0]
        return state.params, state.extra, dict(module.named_buffers())

    torch.testing.assert_close(after_a_step(Blocks(reentrant)), after_a_step(Blocks(None)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_outside_a_call_stays_torchs_own(reentrant):
    fstep.functional(nn.Tanh())[1]({}, X)
    x = X.clone().requires_grad_()
    y = checkpoint(torch.sin, x, use_reentrant=reentrant)
    y.sum().backward()
    assert ("Checkpoint" in y.grad_fn.name(), x.grad.tolist()) == (reentrant, X.cos().tolist())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", ["bert-sdpa", "deberta-v3"])
def test_transformers_gradient_checkpointing_changes_no_gradient(name):
    def grads(checkpointed):
        loss_fn, params = encoder(name, checkpointed=checkpointed)
        state = fstep.init({name: 1.5 * param for name, param in params.items()}, optim.SGD(0.1))
        return accumulate(loss_fn).gradient(state, [padded(ROWS)]).grads

    torch.testing.assert_close(grads(True), grads(False))


def loss_with_dropout(outputs):
    """The loss of two microbatches. `outputs` is given a function of the key and the ids."""
    params, forward = fstep.functional(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)))

    def loss_fn(params, rows, context):
        y = outputs(lambda key, ids: forward(params, FEATURES[rows], key=key, ids=ids), context.key, rows)
        return Sum(y.square().sum(), len(rows))

    return accumulate(loss_fn)(fstep.init(params, optim.SGD(0.1)), IDS.split(4))[1]["loss"]


@pytest.mark.filterwarnings("error")
def test_two_passes_with_the_same_masks_are_a_warning_whose_advice_works():
    with pytest.warns(UserWarning, match=r'fold\("second"\)'):
        assert loss_with_dropout(lambda run, key, ids: run(key, ids) - run(key, ids)) == 0
    assert loss_with_dropout(lambda run, key, ids: run(key, ids) - run(key and key.fold("second"), ids)) > 0


def test_ids_that_start_again_in_each_microbatch_are_a_split_warning():
    with pytest.warns(fstep.SplitWarning, match="index in the dataset"):
        loss_with_dropout(lambda run, key, ids: run(key, torch.arange(len(ids))))


@pytest.mark.parametrize("length", [6, 3])
def test_a_layer_with_the_positions_first_is_refused_keyed_dropout(length):
    params, forward = fstep.functional(nn.TransformerEncoderLayer(4, 2, 8))
    with pytest.raises(fstep.InputError, match="batch_first=True"):
        forward(params, FEATURES.expand(length, 6, 4), key=fstep.Key(0), ids=IDS)


@pytest.mark.parametrize(
    "penalty",
    [lambda lp, step: step / 100 * lp.square(), lambda lp, step: (lp + 0.1).relu()],
    ids=["warm-up", "hinge"],
)
def test_the_kit_passes_a_term_whose_total_is_0(penalty):
    def loss(prediction, batch, context):
        logprobs, weights = prediction.logprobs(), batch.targets.weight
        values = {"ce": -logprobs, "penalty": penalty(logprobs, context.step)}
        return Loss({name: Sum((value * weights).sum(), weights.sum()) for name, value in values.items()})

    model, params = testing.tiny_model()
    objective = fstep.objectives.objective(model, loss)
    testing.assert_counts_match(objective, params, testing.ragged_examples(count=3), model.batch)


def test_the_kit_passes_a_hinge_that_one_example_is_past():
    def loss_fn(params, x):
        return Sum((3 - params["w"] * x).relu().sum(), len(x))

    testing.check(loss_fn, {"w": torch.ones(())}, [X[:1], X[:2], X[2:]], lambda rows: torch.cat([X[:0], *rows]))


AS_DOCUMENTED = """
import torch, fstep
def edit(gradient: fstep.Gradient, name: str) -> None:
    gradient.grads[name] = gradient.grads[name] * 2
def table(context: fstep.Context, name: str, places: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    return context.stats[name].total.index_copy(0, places, own)
"""
# The types of the parameters that the docs leave bare, without which mypy would check little.
TYPES = {
    "model": "fstep.models.Model",
    "prediction": "fstep.models.Prediction",
    "context": "fstep.Context",
    "info": "fstep.StepInfo",
    "params": "fstep.Params",
    "key": "fstep.Key | None",
}
AS_A_USER_RUNS_IT = (
    '# mypy: disable-error-code="no-untyped-def,no-untyped-call,import-not-found,import-untyped,no-any-return"\n'
)


def typed(code):
    tree = ast.parse(code)
    types = TYPES | ({"batch": "fstep.data.Forest"} if "model" in code else {})
    for function in ast.walk(tree):
        for node in function.args.args if isinstance(function, ast.FunctionDef) else ():
            if (function.name, node.arg) == ("prepare", "context"):
                node.annotation = ast.Name("fstep.objectives.PrepareContext")
            elif node.arg in types and not node.annotation:
                node.annotation = ast.Name(types[node.arg])
    return f"{AS_A_USER_RUNS_IT}import fstep, typing\ntokenizer: typing.Any\n{ast.unparse(tree)}\n"


def documented_programs():
    """Each example that a user would copy. A block that starts no file or script goes on from the one before it."""
    yield "as_documented", AS_DOCUMENTED
    for script in ROOT.glob("docs/examples/*.py"):
        yield f"example_{script.stem}", script.read_text()
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        programs = []
        for code in re.findall(r"```python\n(.*?)```", page.read_text().split("## Adding a method")[0], re.DOTALL):
            if programs and not re.search(r"^(# \w+\.py$|import |from fstep)", code, re.MULTILINE):
                programs[-1] += code
            else:
                programs.append(code)
        yield from ((f"{page.stem.replace('-', '_')}_{index}", code) for index, code in enumerate(programs))


def test_mypy_finds_no_error_in_the_documented_examples(tmp_path):
    for name, code in documented_programs():
        if "from openai import" not in code:  # those use nothing of fstep
            (tmp_path / f"{name}.py").write_text(typed(code))
    files = sorted(tmp_path.glob("*.py"))
    done = subprocess.run([sys.executable, "-m", "mypy", *files], cwd=ROOT, capture_output=True, text=True)
    assert len(files) > 25
    assert done.stdout.startswith("Success"), done.stdout + done.stderr


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_updates_of_a_16_bit_param_add_up(dtype):
    state = fstep.init({"w": torch.ones(4096, dtype=dtype)}, fstep.optim.SGD(lr=1e-4), clip_norm=0)
    step = fstep.accumulate(lambda params, batch: fstep.Sum(params["w"].float().sum(), 1))
    for _ in range(100):
        state, _ = step(state, [None])
    assert state.params["w"].float().mean() == pytest.approx(1 - 100 * 1e-4, abs=5e-4)
