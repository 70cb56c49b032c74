import json
import os
import re
import subprocess
import sys
import tomllib

import pytest

from fstep import extras
from tests.runs import ROOT, exported, history, make_config


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_importing_fstep_is_light_and_the_core_needs_no_transformers():
    code = (
        "import sys, fstep; print('torch' in sys.modules); fstep.accumulate, fstep.save, fstep.parallel.Mesh(); "
        "print('transformers' in sys.modules)"
    )
    assert run(sys.executable, "-c", code).split() == ["False", "False"]


def test_the_advice_for_each_extra_installs_the_packages_that_it_has():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras.PACKAGES.keys() == declared.keys() - {"dev", "dev-full"}
    for extra in extras.PACKAGES:
        packages = " ".join(re.match(r"[\w.-]+", requirement)[0] for requirement in declared[extra])
        assert extras.needs("It", extra).endswith(f"named {extra}. Install it: pip install {packages}")


@pytest.mark.full
def test_a_plain_run_imports_no_extra_and_hides_the_libraries_from_the_garbage_collector(tmp_path):
    code = (
        "import gc, json, sys; from fstep.cli.main import main; status = main(sys.argv[1:]); "
        "print(json.dumps([status, gc.isenabled(), gc.get_freeze_count() > 100_000, [*sys.modules]]))"
    )
    *facts, modules = json.loads(run(sys.executable, "-c", code, "train", make_config(tmp_path), cwd=ROOT))
    assert facts == [0, True, True]
    optional = {"bitsandbytes", "datasets", "liger_kernel", "matplotlib", "mlflow", "pyarrow", "tensorboard", "wandb"}
    optional |= {"lm_eval", "s3fs", "starlette", "uvicorn"}
    assert not {"peft", *optional} & set(modules)


@pytest.mark.full
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_outside_the_checkout_trains_and_exports(origin, tmp_path):
    source = f"git+{ROOT.as_uri()}"
    if origin == "wheel":  # by way of the sdist
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
        (source,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        source,
    )
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    code = "import fstep.objectives, fstep.parallel; print(fstep.objectives.__file__)"
    assert run(sys.executable, "-c", code, **options).strip() == str(site / "fstep/objectives/__init__.py")
    assert (site / "fstep/py.typed").is_file()
    assert not (site / "objectives").exists()
    run(site / "bin/fstep", "train", make_config(tmp_path), **options)
    assert len(history(tmp_path / "run")) == 3
    assert "model.norm.weight" in exported(tmp_path / "run")
