from fstep.run import memory
from tests.runs import fstep, make_config


def test_an_offload_that_the_host_cannot_hold_is_refused_before_any_step(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(memory, "device_memory", lambda device: 1e5 if device.type == "cpu" else 1e9)
    assert fstep("train", make_config(tmp_path), "execution.offload=true", "execution.device=cuda") == 2
    assert "of host memory on each rank" in capsys.readouterr().err
    assert not (tmp_path / "run/metrics.jsonl").exists()
