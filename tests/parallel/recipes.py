"""For a case of the matrix, what it shares with its twin: the model, the rows, the objective and the optimizer."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests import pictures
from tests.families import save_model
from tests.objectives.rl.agents import ask
from tests.objectives.test_own_params import HEADED
from tests.parallel.matrix import FEATURES, SAMPLING
from tests.runs import make_config, make_rows, on_policy, write_rows
from tests.sweeps import calling, picture_sizes, seeing

SMALL = {"initializer_range": 0.05}  # so that no layer magnifies the rounding of those before it
COMMON = ("optimizer.momentum=0.5", "optimizer.schedule=constant", "train.steps=2", "checkpoint.every=1")
COMMON += ("data.shuffle=false",)  # a stream shuffles in another way than stored rows do
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
    "partial_rotary_factor": 1.0,
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
_FOR_TEXT = {"dense": ("llama", {}), "hybrid": ("qwen3_5_text", _HYBRID), "experts": ("qwen3_moe", {})}
_FOR_PICTURES = {"dense": "llava", "hybrid": "qwen3_5", "experts": "qwen3_vl_moe"}
# Its calls come one after another, since timing decides the rounds of parallel ones.
AGENT = """
import json, urllib.request

def agent(base_url, api_key, model, prompt):
    def answer(*messages):
        body = json.dumps({"model": model, "messages": messages}).encode()
        headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)) as reply:
            return json.load(reply)["choices"][0]["message"]

    question = {"role": "user", "content": prompt}
    draft = answer(question)
    aside = answer({"role": "user", "content": "yes or no?"})
    final = answer(question, draft, {"role": "user", "content": "again"})
    return len(aside["content"] + final["content"]) % 3
"""


def keys(*values):
    return [key for known in FEATURES.values() for value in values for key in known.get(value, ())]


def recipe(folder, chosen, **sizes):
    """The arguments of `fstep train`. `chosen` has a value for each feature."""
    arguments = [*_objective(folder, chosen["objective"]), *COMMON, *keys(chosen["weights"], chosen["optimizer"])]
    arguments += keys(chosen["rollouts"])
    if chosen["optimizer"] == "Muon" and chosen["objective"] in SAMPLING:
        # With one update a step, the checkpoints hold all that the update was made from.
        arguments += ["objective.minibatches=1", "objective.epochs=1"]
    model, (family, changes) = folder / "chosen", _FOR_TEXT[chosen["model"]]
    changes = changes | sizes
    if chosen["rows"] == "pictures":
        shutil.copytree(_seeing(chosen["model"]).name, model)
        pictures.write_pictured(folder, pictures.rows_for(chosen["objective"]))
        if chosen["objective"] == "distill":
            arguments.append(f"objective.teacher={_noisy_copy(model, folder / 'seeing teacher')}")
    elif chosen["episodes"] == "tools":
        calling.save(save_model(folder / "base", family, **changes, **SMALL), model)
        write_rows(folder / "rows.jsonl", [ask(row["prompt"]) for row in make_rows()])
    else:
        save_model(model, family, **changes, **SMALL)
    if chosen["episodes"] == "tools":
        (folder / "tools.py").write_text(calling.TOOL)
        arguments += [f'objective.tools=["{folder}/tools.py:double"]', "objective.max_turns=2"]
        arguments += ["objective.max_new_tokens=150", "objective.stop=[]"]
        if chosen["optimizer"] == "SGD":  # at 0.1, one step teaches this model to call nothing
            arguments.append("optimizer.lr=0.01")
    if chosen["episodes"] == "agent":
        (folder / "agent.py").write_text(AGENT)
        arguments.append(f"objective.agent={folder}/agent.py:agent")
    if chosen["model"] == "experts" and chosen["precision"] != "fp32":
        _take_every_expert(model / "config.json")
    return *arguments, f"model.name={model}"


def _objective(folder, objective):
    if objective in SAMPLING:
        return *on_policy(folder, objective), "eval=null"
    if objective == "own head":
        (folder / "headed.py").write_text(HEADED)
        return make_config(folder, rows=make_rows(count=7)), f"objective.kind={folder}/headed.py:headed"
    config = make_config(folder, kind=objective, rows=make_rows(objective, 7))
    if objective == "distill":
        save_model(folder / "teacher", seed=1, **SMALL)
    return (config,)


@functools.cache
def _seeing(model):
    """With two layers, where the sweeps' models have four."""
    folder, family = tempfile.TemporaryDirectory(), _FOR_PICTURES[model]
    changes, *others = picture_sizes.sizes(family)
    text = {"num_hidden_layers": 2} | ({"layer_types": _HYBRID["layer_types"]} if model == "hybrid" else {})
    with torch.random.fork_rng():
        seeing.save(family, folder.name, sizes=(changes | {"text_config": text}, *others))
    _change_weights(folder.name, _tamed)
    return folder


def _tamed(name, weight):
    """A weight of the sweeps' models, made like those of the text models, whose layers do not magnify rounding."""
    if name.endswith("A_log"):  # it sets how fast a recurrent layer forgets
        return torch.full_like(weight, -3)
    return weight * SMALL["initializer_range"] / weight.std() if weight.ndim > 1 else weight


def _noisy_copy(model, folder):
    shutil.copytree(model, folder)
    generator = torch.Generator().manual_seed(0)
    _change_weights(folder, lambda _, w: w + SMALL["initializer_range"] * torch.randn(w.shape, generator=generator))
    return folder


def _change_weights(model, change):
    file = Path(model, "model.safetensors")
    weights = {name: change(name, weight) for name, weight in load_file(file).items()}
    save_file(weights, file, metadata={"format": "pt"})


def _take_every_expert(file):
    """Rounding then cannot send a token to another."""
    config = json.loads(file.read_text())
    config.get("text_config", config)["num_experts_per_tok"] = 4
    file.write_text(json.dumps(config))
