"""A name that has gone from inside transformers or peft costs only the feature that needs it.

There is none that a plain model cannot do without.
"""

import ast
import pickle
import re
from pathlib import Path

import pytest

import fstep
from fstep.hf import internals
from fstep.hf.pretrained import auto_class, check_config, is_multimodal
from fstep.models import LoraConfig
from tests.families import ragged, save_model
from tests.published import save_fp8
from tests.runs import ROOT
from tests.sweeps.tiny_configs import tiny_config

SOURCES = sorted(Path(internals.__file__).parent.glob("*.py"))
LIBRARIES = ("transformers", "peft")
TABLES = [
    f"transformers.models.auto.modeling_auto:MODEL_FOR_{task}_MAPPING_NAMES"
    for task in ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_CLASSIFICATION")
]
RENAMING = "peft.utils.transformers_weight_conversion:convert_peft_adapter_state_dict_for_transformers"


def load(folder, **options):
    return fstep.models.load(folder, device="cpu", router_balance=0.0, **options)


def step(model, params):
    state = fstep.init(params, fstep.optim.SGD(lr=0.1))
    return fstep.accumulate(fstep.objectives.sft(model)).gradient(state, model.microbatches(ragged())).metrics["loss"]


def export_whole(base, scratch):
    fstep.models.export(*load(base), scratch / "export")


def load_fp8(base, scratch):
    save_fp8(scratch / "fp8", "llama")
    load(scratch / "fp8")


def load_lora(base, scratch):
    load(base, lora=LoraConfig(rank=2))


def load_lora_with_tokens(base, scratch):
    load(base, lora=LoraConfig(rank=2), add_tokens=["<new>"])


REQUIRED = {
    "transformers.conversion_mapping:get_model_conversion_mapping": export_whole,
    "transformers.core_model_loading:WeightRenaming": export_whole,
    "transformers.core_model_loading:rename_source_key": export_whole,
    "transformers.core_model_loading:dot_natural_key": export_whole,
    "huggingface_hub.serialization._base:parse_size_to_int": export_whole,
    "transformers.integrations.finegrained_fp8:Fp8Dequantize": load_fp8,
    "transformers.integrations.finegrained_fp8:Fp8Dequantize._dequantize_one": load_fp8,
    "peft.tuners.lora:LoraLayer": load_lora,
    "peft.tuners.trainable_tokens:TrainableTokensLayer": load_lora_with_tokens,
}
NAMES = [*TABLES, RENAMING, *REQUIRED]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("internals") / "base")


@pytest.fixture(scope="module")
def loss(base):
    return step(*load(base))


@pytest.fixture
def remove(monkeypatch):
    """Hides a name from fstep alone, since the libraries use their own names too."""
    optional = internals.optional

    def hide(name):
        def without(path):
            return None if f"{path}.".startswith(f"{name}.") else optional(path)

        monkeypatch.setattr(internals, "optional", without)

    return hide


def nodes(file):
    return ast.walk(ast.parse(file.read_text()))


@pytest.mark.parametrize("package", ["fstep", "objectives", "parallel"])
def test_no_module_imports_from_inside_either_library(package):
    everything = [node for file in (ROOT / package).rglob("*.py") for node in nodes(file)]
    modules = [alias.name for node in everything if isinstance(node, ast.Import) for alias in node.names]
    for node in everything:
        if isinstance(node, ast.ImportFrom):
            modules.append(node.module)
            if node.module in LIBRARIES:
                values = {alias.name: getattr(__import__(node.module), alias.name) for alias in node.names}
                assert not [name for name, value in values.items() if name[0] == "_" or isinstance(value, type(ast))]
    assert not [module for module in modules if module.startswith(tuple(f"{name}." for name in LIBRARIES))]


def test_every_name_that_loading_and_exporting_look_up_is_listed_here():
    files = [file for file in SOURCES if file.name != "patch.py"]  # the forward pass's names are tested with it
    texts = {node.value for file in files for node in nodes(file) if isinstance(node, ast.Constant)}
    paths = {
        text for text in map(str, texts) if re.fullmatch(r"(transformers|peft|huggingface_hub)[\w.]*:[\w.]+", text)
    }
    assert {path for path in paths if not any(name.startswith(path) for name in NAMES)} == set()


@pytest.mark.parametrize("name", NAMES)
def test_the_installed_library_has_it(name):
    assert internals.optional(name) is not None


@pytest.mark.parametrize("name", NAMES)
def test_a_plain_model_trains_without_it(name, base, loss, remove):
    remove(name)
    assert step(*load(base)) == loss


@pytest.mark.parametrize("name", REQUIRED)
def test_the_feature_that_needs_it_says_so(name, base, tmp_path, remove):
    remove(name)
    with pytest.raises(internals.MissingInternalError, match=f"needs {name.replace(':', '.')}.* does not have"):
        REQUIRED[name](base, tmp_path)


@pytest.mark.parametrize("name", TABLES)
def test_families_are_judged_alike_without_a_table_of_names(name, remove):
    def judge(config):
        try:
            check_config(config, "it", "model.name", trust=False)
        except fstep.InputError as error:
            return str(error)
        return auto_class(config, trust=False), is_multimodal(config)

    configs = [tiny_config(family) for family in ("llama", "gemma3", "llava", "qwen2_audio", "t5", "shieldgemma2")]
    expected = [judge(config) for config in configs]
    remove(name)
    assert [judge(config) for config in configs] == expected


@pytest.mark.parametrize("name", [RENAMING, "peft.tuners.trainable_tokens:TrainableTokensLayer"])
def test_an_ordinary_adapter_trains_and_merges_without_it(name, base, tmp_path, remove):
    expected = load(base, lora=LoraConfig(rank=2))
    remove(name)
    model, params = load(base, lora=LoraConfig(rank=2))
    assert (params.keys(), step(model, params)) == (expected[1].keys(), step(*expected))
    fstep.models.export(model, params, tmp_path / "merged", merge=True)


def test_the_subclass_of_pefts_layer_for_experts_can_be_pickled(tmp_path):
    model, params = load(save_model(tmp_path, "qwen3_moe"), lora=LoraConfig(rank=2))
    params = {name: param + 0.05 for name, param in params.items()}
    assert step(pickle.loads(pickle.dumps(model)), params) == step(model, params)
