import functools
import gc
import hashlib
import importlib
import linecache
import multiprocessing
import os
import pickle
import py_compile
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ProcessPoolExecutor

import pytest

from fstep.user_code import code_digest, load_function, load_functions, source_digest
from tests.faults.test_users_files import write
from tests.runs import ROOT


@pytest.fixture(autouse=True)
def _own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("utils", None)


def load(folder, key="objective.rewards"):
    return load_function(f"{folder}/main.py:f", key)


LATE = "def f():\n    import utils\n    return utils.VALUE\n"
IMPORTS = {
    "import utils\nVALUE = utils.VALUE": "utils.py",
    "from . import utils\nVALUE = utils.VALUE": "utils.py",
    "from between import VALUE": "utils.py",
    "import pkg.inner\nVALUE = pkg.inner.VALUE": "pkg/inner.py",
    "from pkg.outer import VALUE": "pkg/inner.py",
    "import bare.inner as inner\nVALUE = inner.VALUE": "bare/inner.py",
    "import importlib.util\nVALUE = importlib.import_module('utils').VALUE": "utils.py",
    "from importlib import import_module\nname = 'inner'\nVALUE = import_module(f'bare.{name}').VALUE": "bare/inner.py",
    "VALUE = __import__('UTILS'.lower()).VALUE": "utils.py",
    "import os, sys\nsys.path.append(os.path.dirname(__file__) + '/lib')\nfrom deep import VALUE": "lib/deep.py",
}


@pytest.mark.parametrize("statement", IMPORTS)
def test_an_edit_reaches_the_function_and_its_digest_however_the_neighbour_is_imported(statement, tmp_path):
    write(tmp_path, {"pkg/__init__.py": "", "pkg/outer.py": "from .inner import VALUE"})
    write(tmp_path, {"main.py": statement + "\nf = lambda: VALUE", "between.py": "from utils import *"})
    digests = set()
    for value in (1, 2):
        write(tmp_path, {IMPORTS[statement]: f"VALUE = {value}"})
        assert load(tmp_path)() == value
        digests.add(source_digest(f"{tmp_path}/main.py:f", "key"))
    assert len(digests) == 2


def test_a_file_in_a_package_has_that_package_for_a_neighbour(tmp_path):
    write(tmp_path / "project", {"__init__.py": "", "main.py": "from project.utils import VALUE\nf = lambda: VALUE"})
    for value in (1, 2):
        write(tmp_path / "project", {"utils.py": f"VALUE = {value}"})
        assert load(tmp_path / "project")() == value


def test_functions_of_two_folders_that_run_in_turn_import_their_own(tmp_path):
    for name in "ab":
        write(tmp_path / name, {"main.py": LATE, "utils.py": f"VALUE = {name!r}"})
    a, b = load_functions({f"{tmp_path}/{name}/main.py:f": "objective.tools" for name in "ab"}).values()
    assert [a(), b(), a()] == ["a", "b", "a"]


def test_stale_bytecode_is_not_run(tmp_path):
    write(tmp_path, {"main.py": LATE, "utils.py": "VALUE = 1"})
    before = (tmp_path / "utils.py").stat()
    py_compile.compile(tmp_path / "utils.py")
    write(tmp_path, {"utils.py": "VALUE = 2"})
    os.utime(tmp_path / "utils.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load(tmp_path)() == 2


def test_a_row_function_leaves_the_objectives_modules_alone(tmp_path):
    write(tmp_path, {"main.py": LATE, "tools.py": "from main import f", "utils.py": "VALUE = []"})
    tool, reward = load_functions(
        {f"{tmp_path}/tools.py:f": "objective.a", f"{tmp_path}/main.py:f": "objective.b"}
    ).values()
    tool().append(1)
    assert load(tmp_path, "data.function")() == []
    assert reward() == [1] and pickle.loads(pickle.dumps(reward)) is tool


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_function_runs_in_another_process_with_its_neighbours(method, tmp_path):
    write(tmp_path, {"main.py": LATE, "utils.py": "VALUE = 7"})
    function = load(tmp_path)
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert pool.submit(function).result() == 7


def test_a_pickle_that_names_a_neighbour_plainly_still_loads(tmp_path):
    main = "import pickle\nf = lambda: pickle.loads(b'cutils\\nVALUE\\n.')"
    write(tmp_path, {"main.py": main, "utils.py": "VALUE = 7"})
    assert load(tmp_path)() == 7


def test_what_an_earlier_load_held_is_freed(tmp_path):
    write(tmp_path, {"main.py": LATE, "utils.py": "class Judge: pass\nVALUE = Judge()"})
    judge = weakref.ref(load(tmp_path)())
    load(tmp_path)
    gc.collect()
    assert judge() is None


def test_a_program_shares_the_neighbours_that_it_has_imported(tmp_path):
    program = (
        "import utils\nfrom fstep import user_code\nutils.VALUE = 2\nprint(user_code.load_function('main.py:f', 'a')())"
    )
    write(tmp_path, {"main.py": LATE, "utils.py": "VALUE = 1", "program.py": program})
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    assert subprocess.check_output([sys.executable, "program.py"], cwd=tmp_path, env=environment, text=True) == "2\n"


def test_a_notebook_keeps_its_own_copy_of_a_neighbour_that_it_has_since_edited(tmp_path):
    write(tmp_path, {"main.py": LATE, "utils.py": "VALUE = 1"})
    sys.path.insert(0, str(tmp_path))
    utils = importlib.import_module("utils")
    write(tmp_path, {"utils.py": "VALUE = 2"})
    with pytest.warns(UserWarning, match=r"utils\.py was written after this program began"):
        assert load(tmp_path)() == 2
    assert sys.modules["utils"] is utils and utils.VALUE == 1


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("math", {"math.py": ""}),
        ("fstep", {"fstep/__init__.py": ""}),
        ("yaml", {"yaml/notes.txt": ""}),
        ("yaml", {"yaml/__init__.py": "", "yaml-6.dist-info/RECORD": "yaml/__init__.py,,"}),
    ],
)
def test_what_is_no_neighbour_is_neither_copied_nor_hashed(name, files, tmp_path):
    main = f"import {name}\nf = lambda: {name}"
    write(tmp_path, {"main.py": main, **files})
    assert load(tmp_path)() is importlib.import_module(name)
    assert source_digest(f"{tmp_path}/main.py:f", "key") == hashlib.sha256(main.encode()).hexdigest()


def test_a_virtual_environment_beside_the_file_is_not_hashed(tmp_path):
    write(tmp_path, {"main.py": LATE, ".venv/lib/site-packages/utils.py": "VALUE = 1"})
    sys.path.append(f"{tmp_path}/.venv/lib/site-packages")
    assert load(tmp_path)() == 1
    assert source_digest(f"{tmp_path}/main.py:f", "key") == hashlib.sha256(LATE.encode()).hexdigest()


def test_a_file_with_the_name_of_a_package_imports_that_package(tmp_path):
    write(tmp_path, {"yaml.py": "import yaml\nf = lambda: yaml.safe_load('1')"})
    assert load_function(f"{tmp_path}/yaml.py:f", "log.trackers")() == 1


def test_the_digest_does_not_depend_on_the_folder_and_ends_with_the_files_own(tmp_path):
    write(tmp_path / "a", {"main.py": LATE, "utils.py": "VALUE = 1"})
    write(shutil.copytree(tmp_path / "a", tmp_path / "b/c"), {"unused.py": ""})
    (digest,) = {source_digest(f"{tmp_path}/{folder}/main.py:f", "key") for folder in ("a", "b/c")}
    assert digest.endswith("+" + hashlib.sha256(LATE.encode()).hexdigest())


def test_the_digest_of_a_notebooks_function_follows_the_modules_that_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"utils.py": "VALUE = 1"})
    sys.path.insert(0, str(tmp_path))
    cell = ["import utils\n", "def f():\n", "    return utils.VALUE\n"]
    monkeypatch.setitem(linecache.cache, "<cell>", (1, None, cell, "<cell>"))
    exec(compile("".join(cell), "<cell>", "exec"), names := {})
    before = code_digest(names["f"])
    write(tmp_path, {"utils.py": "VALUE = 2"})
    assert code_digest(names["f"]) != before


def test_the_digest_of_a_function_that_is_passed_itself_follows_its_neighbours(tmp_path):
    write(tmp_path, {"main.py": LATE, "utils.py": "VALUE = 1"})
    function = load(tmp_path)
    before = code_digest(function)
    write(tmp_path, {"utils.py": "VALUE = 2"})
    assert code_digest(function) != before


def test_a_partials_arguments_count_as_its_code():
    first, same, other = (code_digest(functools.partial(shutil.which, mode=n)) for n in (1, 1, 2))
    assert first == same != other
