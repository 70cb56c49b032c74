"""Whatever another trainer's file holds, it is converted or refused."""

import inspect
import json
import random
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import yaml

from fstep.convert import axolotl, conversion, llamafactory, methods, swift, torchtune, training, trl
from fstep.run.config.parsing import to_config
from tests.convert.theirs import AXOLOTL, CHATS, DATASET_INFO, LLAMA_FACTORY, SWIFT, TORCHTUNE, TRL, write_dataset_info
from tests.fuzzing import ODD_VALUES, damaged_bytes, damaged_value, read_or_refused

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 4))]
OF_TRL = "model_name_or_path: ./model\ndataset_name: a/b\n"
OF_SWIFT = "model: ./model\ndataset: ['hf::a/b:c/d#5', chats.jsonl]\n"
CONFIGS = [
    (axolotl, AXOLOTL + "adapter: lora\nlora_r: 4\nlora_alpha: 8\nlora_target_modules: [q_proj]\ntokens: [a]"),
    (axolotl, AXOLOTL + "rl: grpo\nmicro_batch_size: 8\ntrl: {reward_funcs: [a.b], reward_weights: [2], beta: 0.1}"),
    (
        axolotl,
        AXOLOTL + "rl: dpo\ntest_datasets: [{path: a/b, split: 'test[:5]', type: {field_prompt: q}, roles: {user: u}}]",
    ),
    (llamafactory, LLAMA_FACTORY + "eval_dataset: web\nlora_target: q_proj,v_proj\nlr_scheduler_kwargs: {min_lr: 0}"),
    (llamafactory, LLAMA_FACTORY.replace("menus", "votes,web") + "stage: dpo\nmix_strategy: a\ninterleave_probs: 1,2"),
    (torchtune, TORCHTUNE + CHATS + "model: {_component_: qlora, lora_attn_modules: [q_proj], lora_rank: 4}"),
    (
        torchtune,
        TORCHTUNE + "dataset: [{_component_: alpaca_dataset, column_map: {input: a}}]\nkd_ratio: 0.5\n"
        "teacher_checkpointer: {checkpoint_dir: a}\nkd_loss: {_component_: ForwardKL}",
    ),
    (trl, OF_TRL + "beta: 0.1\nloss_type: [sigmoid, sft]\nloss_weights: [1, 2]\nuse_peft: true\neval_strategy: steps"),
    (trl, OF_TRL + "reward_funcs: [a]\nmax_prompt_length: 9\nsteps_per_generation: 2\nmax_steps: 5"),
    (trl, OF_TRL + "datasets: [{path: json, data_files: [a.json]}]\npacking: true\nwarmup_steps: 2"),
    (swift, OF_SWIFT + "rlhf_type: gkd\nteacher_model: a\nlmbda: 1\nloraplus_lr_ratio: 2\ntrain: {seed: 1}"),
    (swift, OF_SWIFT + "global_batch_size: 4\ntrain_iters: 3\nlr: 1.0e-5\nmin_lr: 1.0e-6"),
]
SCRIPTS = [
    f'n=2\nexport B="$((n * 4))"\nNPROC_PER_NODE=$n swift rlhf {SWIFT} \\\n'
    """ --max_steps ${B:-1} --a '{"b": 1}' > log""",
    f"# a remark\naccelerate launch --num_processes $(expr 4 / 2) sft.py {TRL} --lora_target_modules a b --use_peft",
    "llamafactory-cli train $(dirname $0)/named.yaml cutoff_len=9 a.b=c",
]
ODD = [*ODD_VALUES, "None", "NaN", "inf", "1e999", "a b", ",", "1,nan", "${home}", "/", "*", "2026-01-01", [0], [-1, 0]]


def names_read_by(module):
    """The words in the strings of a trainer's rules, among which are all of its keys."""
    text = "".join(map(inspect.getsource, (module, methods, training)))
    return sorted({word for string in re.findall(r'"([\w. ]+)"', text) for word in string.split()})


def convert(name, content):
    path = Path(name)
    path.write_bytes(content)
    converted = conversion.convert(path)
    written = conversion.to_toml(converted, path).encode()
    try:
        to_config(tomllib.loads(written.decode()))
    except ValueError as error:
        raise AssertionError(f"it wrote a config that fstep refuses: {error}") from error


@pytest.fixture(autouse=True)
def _named_files(_in_a_new_folder):
    write_dataset_info()
    Path("named.yaml").write_text(LLAMA_FACTORY)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("number", range(len(CONFIGS)))
def test_a_config_with_any_keys_and_values_is_converted_or_refused(number, seed):
    module, text = CONFIGS[number]
    generator = random.Random(f"{number} {seed}")
    names = names_read_by(module)
    config = yaml.safe_load(text)
    convert("theirs.json", json.dumps(config).encode())
    for attempt in range(300 if seed else 6):
        if attempt % 2:
            damaged = damaged_value(config, generator, names, ODD)
        else:
            damaged = config | {generator.choice(names): generator.choice(ODD) for _ in range(3)}
        with read_or_refused(damaged):
            convert("theirs.json", json.dumps(damaged).encode())


@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_yaml_is_converted_or_refused(seed):
    generator = random.Random(seed)
    for _ in range(600 if seed else 15):
        content = damaged_bytes(generator.choice(CONFIGS)[1].encode(), generator)
        with read_or_refused(content):
            convert("theirs.yaml", content)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("script", SCRIPTS, ids=["ms-swift", "TRL", "LLaMA-Factory"])
def test_a_damaged_script_is_converted_or_refused(script, seed):
    generator = random.Random(seed)
    names = names_read_by(swift)
    convert("theirs.sh", script.encode())
    for _ in range(300 if seed else 10):
        option = f" --{generator.choice(names)} {shlex.quote(str(generator.choice(ODD)))}"
        content = damaged_bytes((script.removesuffix(" > log") + option).encode(errors="replace"), generator)
        with read_or_refused(content):
            convert("theirs.sh", content)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_list_of_llama_factorys_sets_is_read_or_refused(seed):
    generator = random.Random(seed)
    names = names_read_by(llamafactory)
    for _ in range(300 if seed else 10):
        name = generator.choice(["menus", "votes", "web"])
        sets = damaged_value({name: DATASET_INFO[name]}, generator, names, ODD)
        Path("data/dataset_info.json").write_text(json.dumps(sets))
        with read_or_refused(sets):
            convert("theirs.yaml", LLAMA_FACTORY.replace("menus", name).encode())


def repeated(text, size):
    return text * (size // len(text))


def numbered(form, size):
    return "".join(map(form.format, range(size // (len(form) + 3))))


COMMAND = f"swift sft {SWIFT} "
HOSTILE = {
    "aliases of aliases.yaml": lambda _: (
        AXOLOTL + "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    ),
    "merges of merges.yaml": lambda _: (
        AXOLOTL + "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))
    ),
    "an alias of itself.yaml": lambda _: AXOLOTL + "a: &a [*a]",
    "aliases of a long text.yaml": lambda size: (
        AXOLOTL + f"a: &a {repeated('x', size // 2)}\ntokens: [{repeated('*a,', size // 2)}]"
    ),
    "aliases of references.yaml": lambda size: (
        TORCHTUNE + CHATS + f"a: &a '{'${a}' * 120}'\nb: [{repeated('*a,', size // 2)}]"
    ),
    "deep lists.yaml": lambda size: AXOLOTL + "a: " + repeated("[", size // 2) + repeated("]", size // 2),
    "deep tables.json": lambda size: '{"a":' * (size // 6) + "1" + "}" * (size // 6),
    "a long key over many.json": lambda size: json.dumps(
        yaml.safe_load(AXOLOTL) | {repeated("k", size // 2): [0] * (size // 6)}
    ),
    "many keys.yaml": lambda size: AXOLOTL + numbered("k{}: 1\n", size),
    "many sets.yaml": lambda size: AXOLOTL + f"test_datasets: [{repeated('a,', size // 3)}]",
    "many tokens.yaml": lambda size: LLAMA_FACTORY + "add_tokens: " + numbered("t{},", size),
    "many names of a set.yaml": lambda size: LLAMA_FACTORY + "eval_dataset: " + repeated("web,", size),
    "a long name.yaml": lambda size: AXOLOTL + "test_datasets: " + repeated("x", size),
    "deep JSON in an option.sh": lambda size: COMMAND + "--a '" + '{"a":' * 900 + "1" + "}" * 900 + "'",
    "a deep override.sh": lambda size: "llamafactory-cli train named.yaml " + repeated("a.", size) + "a=1",
    "many overrides.sh": lambda size: "llamafactory-cli train named.yaml " + numbered("k{}=1 ", size),
    "many variables.sh": lambda size: numbered("v{}=;", size) + COMMAND,
    "many uses of a long variable.sh": lambda size: (
        f"a={repeated('x', size // 3)}\n{COMMAND} --b " + repeated("$a$a ", size // 2)
    ),
    "many scripts.sh": lambda size: repeated("a.py ", size),
    "many commands that name a config.sh": lambda size: repeated("lmf train named.yaml\n", size),
    "open defaults.sh": lambda size: COMMAND + repeated("${a:-", size),
    "open substitutions.sh": lambda size: COMMAND + repeated("$(()", size),
    "large products.sh": lambda size: f"a={'9' * 4000}\n" + repeated(f"b=$(({'a*' * 95}a))\n", size - 4000) + COMMAND,
}


@pytest.mark.full
@pytest.mark.parametrize("size", [9_000, 30_000, 250_000])
@pytest.mark.parametrize("name", HOSTILE)
def test_a_file_that_stands_for_far_more_than_its_size_is_converted_or_refused(name, size):
    with read_or_refused(name):
        convert(name, HOSTILE[name](size).encode())
