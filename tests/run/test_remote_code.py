import pytest
from transformers import dynamic_module_utils

from tests.remote import save_remote_model
from tests.runs import assert_same_run, fstep, history, make_config, train

TRUST = "model.trust_remote_code=true"


@pytest.mark.parametrize("adapter", [(), pytest.param(("lora={}",), marks=pytest.mark.full)])
def test_only_the_users_own_command_lets_a_models_code_run(adapter, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    config, run, ran = make_config(tmp_path), tmp_path / "run", save_remote_model(tmp_path / "model")
    assert (fstep("train", config, *adapter), ran.exists()) == (2, False)
    train(config, TRUST, *adapter, f"output={tmp_path / 'unbroken'}")
    train(config, TRUST, *adapter, "--stop-after", 1)
    train(config, TRUST, *adapter)
    assert_same_run(run, tmp_path / "unbroken")
    assert len(history(run)) == 3

    for command, consent in (
        (("export", run, tmp_path / "out"), "--trust-remote-code"),
        (("generate", run, "one", "--max-new-tokens", 2), "--trust-remote-code"),
        (("generate", run / "export", "one", "--max-new-tokens", 2), "--trust-remote-code"),
        (("eval", run), TRUST),
        (("train", config, f"model.name={run}/checkpoints/step-000003", f"output={tmp_path / 'branch'}"), TRUST),
    ):
        capsys.readouterr()
        assert fstep(*command) == 2
        assert "needs Python code that comes with it" in capsys.readouterr().err
        assert fstep(*command, consent) == 0, capsys.readouterr().err
