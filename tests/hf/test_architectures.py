import re
import subprocess
import sys

import pytest
import transformers

import fstep
from fstep.models import probe
from tests.families import save_model
from tests.runs import ROOT

PAGE = (ROOT / "docs/models.md").read_text()


@pytest.fixture
def judge():
    from tests.sweeps.architectures import judge

    return judge


@pytest.mark.parametrize(
    ("family", "verdict"),
    [
        ("deepseek_v3", "packed"),
        ("opt", "packed"),
        ("moshi", "packed when short"),
        ("gpt_neo", "padded"),
        ("zamba", "padded"),  # packed, its scan leaks less than the probe's tolerances
        ("phimoe", "only without dropout"),
        ("xlnet", "refused"),
    ],
)
def test_a_family_is_right_on_its_path_or_refused(family, verdict, judge):
    found, reason = judge(family)
    assert found == verdict, reason


def test_the_sweep_finds_a_window_that_the_probe_cannot(judge, monkeypatch):
    monkeypatch.setattr(probe, "_max_packed_length", lambda *_: (float("inf"), ""))
    assert judge("phimoe")[0] == "wrong"


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "depend on the tokens that follow"),
        ("mixtral", {"router_jitter_noise": 0.1}, "Set model.dropout = false"),
        ("opt", {"layerdrop": 0.1, "ffn_dim": 48}, "Set model.dropout = false"),
    ],
)
def test_a_setting_that_would_train_wrongly_is_refused(family, changes, message, tmp_path):
    with pytest.raises(fstep.InputError, match=message):
        fstep.models.load(save_model(tmp_path, family, **changes))


@pytest.mark.full
def test_no_family_is_wrong_and_the_page_has_the_result():
    done = subprocess.run(
        [sys.executable, "-m", "tests.sweeps.architectures"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, re.findall(r".* (?:wrong|crashed) .*", done.stderr) or done.stderr
    if f"transformers {transformers.__version__} " in PAGE:  # another version has other families
        assert done.stdout.partition("\n\n")[2] in PAGE
