"""Nothing of the user's is removed from a folder that fstep replaces."""

import hashlib
import itertools
import json
import os
import warnings
from pathlib import Path

import pytest
import torch

import fstep
from fstep.storage import owned
from tests.damage import SPOIL

FIRST = {"config.json": "1", "model-1-of-2.safetensors": "1", "templates/tools.jinja": "1"}
SECOND = {"config.json": "2", "model.safetensors": "2", "LICENSE": "2"}


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def export(path, files):
    with owned.write_folder(path) as folder:
        put(folder, files)
    owned.write_file(path, "README.md", b"card")


def tree(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != owned.LIST)
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


def within(folder, files):
    return {f"{folder}/{name}": text for name, text in files.items()}


NEW = within("export", SECOND | {"README.md": "card"})


def test_an_untouched_folder_is_replaced_without_a_trace(tmp_path, recwarn):
    for files in (FIRST, SECOND):
        export(tmp_path / "export", files)
    assert (tree(tmp_path), list(tmp_path.iterdir()), len(recwarn)) == (NEW, [tmp_path / "export"], 0)
    assert not (tmp_path / "export/templates").exists()


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        *((name, "export") for name in ("notes.txt", ".git/HEAD", "model.gguf", "results/config.json")),
        *((name, "kept-export") for name in (*FIRST, "README.md", "LICENSE", "templates/mine.jinja")),
        ("adapter_config.json", "kept-export"),
    ],
)
def test_a_file_of_the_users_stays_unless_it_is_in_the_way(name, folder, tmp_path):
    export(tmp_path / "export", FIRST)
    put(tmp_path / "export", {name: "mine"})
    with pytest.warns(match=f"{tmp_path / folder}.*: {name.partition('/')[0]}"):
        export(tmp_path / "export", SECOND)
    assert tree(tmp_path) == NEW | {f"{folder}/{name}": "mine"}


@pytest.mark.filterwarnings("ignore:.*is replaced")
def test_each_edit_is_kept_apart_and_no_link_is_followed(tmp_path):
    export(path := tmp_path / "export", FIRST)
    (path / "templates").symlink_to((path / "templates").rename(tmp_path / "outside"))
    for edit in "ab":
        (path / "README.md").write_text(edit)
        export(path, SECOND)
    kept = {"kept-export/README.md": "a", "kept-2-export/README.md": "b", "outside/tools.jinja": "1"}
    assert (tree(tmp_path), (tmp_path / "kept-export/templates").is_symlink()) == (NEW | kept, True)


LATER = json.dumps({"format": 3, "files": {"config.json": hashlib.sha256(b"1").hexdigest()}})


@pytest.mark.parametrize("listing", ['{"format": 1}', "", "[]", '{"files": 3}', pytest.param(LATER, id="later")])
def test_without_a_list_every_file_is_kept(listing, tmp_path):
    earlier = {"config.json": "1", "adapter_model.safetensors": "1", "README.md": "1"}
    put(tmp_path / "export", earlier | {"notes.txt": "mine", owned.LIST: listing})
    with pytest.warns(match="notes.txt"), pytest.warns(match=f"no list.*kept as {tmp_path / 'kept-export'}"):
        export(tmp_path / "export", SECOND)
    assert tree(tmp_path) == NEW | within("kept-export", earlier) | {"export/notes.txt": "mine"}


def replace_and_die(path, at):
    """Whether the process died, which it does without cleaning up at its file operation number `at`."""
    if not (child := os.fork()):
        count = itertools.count()
        for name in ("rename", "replace", "unlink", "rmdir"):
            real = getattr(Path, name)
            setattr(Path, name, lambda *a, real=real, **k: os._exit(1) if next(count) == at else real(*a, **k))
        try:
            export(path, SECOND)
            os._exit(0)
        finally:
            os._exit(2)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 1)
    return bool(status)


@pytest.mark.full
def test_a_crash_at_any_point_of_a_replacement_loses_nothing(tmp_path):
    warnings.simplefilter("ignore")
    for at in itertools.count():
        export(path := tmp_path / str(at) / "export", FIRST)
        put(path, {"notes.txt": "mine", "README.md": "edited"})
        died = replace_and_die(path, at)
        export(path, SECOND)
        assert tree(path.parent) == NEW | {"export/notes.txt": "mine", "kept-export/README.md": "edited"}, at
        if not died:
            break
    assert at > 10


def test_files_have_the_mode_that_the_umask_gives(tmp_path):
    before = os.umask(0o027)
    try:
        with owned.write_folder(tmp_path / "export") as folder:
            (folder / "model.safetensors").touch(0o600)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "export").iterdir()} == {0o640}


def test_saving_over_a_checkpoint_keeps_it_only_if_it_was_changed(tmp_path):
    state, path = fstep.init({"w": torch.ones(2)}, fstep.optim.SGD(lr=0.1)), tmp_path / "state"
    for _ in range(2):
        fstep.save(state, path)
    assert list(tmp_path.iterdir()) == [path]
    SPOIL["altered at the end"](path / "tensors-0.safetensors")
    changed = (path / "tensors-0.safetensors").read_bytes()
    with pytest.warns(match="kept as .*kept-state"):
        fstep.save(state, path)
    assert (tmp_path / "kept-state/tensors-0.safetensors").read_bytes() == changed
    assert fstep.load(path).params["w"].tolist() == [1, 1]
