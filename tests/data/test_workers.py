import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from multiprocessing.context import ForkProcess

import pytest

from fstep.data import load, prepare
from fstep.data.encode.tokenizer import Text, Tokenizer
from fstep.errors import InputError
from tests.data.examples import TOKENIZER, write_jsonl
from tests.data.test_containers import rows_of
from tests.runs import ROOT
from tests.tokenizer import small_tokenizer

ROWS = [*rows_of("sequence", 0, None), {"text": 5}, *rows_of("sequence", 1, None)]


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(prepare, "BATCH_ROWS", 3)
    monkeypatch.setattr(prepare, "worker_count", lambda: 3)


def workers_left():
    """The ranks that other tests keep come from a fork server, and workers from a plain fork."""
    return [child for child in multiprocessing.active_children() if isinstance(child, ForkProcess)]


def test_workers_store_the_bytes_that_one_process_stores(tmp_path, monkeypatch):
    def marking(self, entries):
        (tmp_path / f"{os.getpid()}.pid").touch()
        return finish(self, entries)

    finish = prepare.Preparer.finish
    stored = []
    monkeypatch.setattr(prepare.Preparer, "finish", marking)
    (tmp_path / "rows.py").write_text("import itertools\nN = itertools.count()\nf = lambda r: r | {'n': next(N)}\n")
    path = write_jsonl(tmp_path / "a.jsonl", ROWS)
    for count in 1, 3:
        (folder := tmp_path / str(count)).mkdir()
        monkeypatch.setattr(prepare, "worker_count", lambda count=count: count)
        monkeypatch.setenv("FSTEP_CACHE", str(folder))
        function = f"{(tmp_path / 'rows.py').rename(folder / 'rows.py')}:f"
        load(path, TOKENIZER, function=function, bad_rows="drop", max_length=300)
        (folder / "rows.py").rename(tmp_path / "rows.py")
        stored.append({file.name: file.read_bytes() for file in folder.glob("data-*/*/*")})
    assert len(list(tmp_path.glob("*.pid"))) > 1
    assert {"records.bin", "index.bin", "manifest.json"} <= stored[0].keys()
    assert stored[0] == stored[1]
    assert not workers_left()


def test_the_first_bad_row_is_the_one_reported_though_a_later_fault_is_read_first(tmp_path):
    (path := tmp_path / "a.csv").write_text("input_ids\n" + '"[5, 6]"\n' * 20 + "[-1]\n" + '"[5, 6]"\n' * 6 + '"[5')
    with pytest.raises(InputError, match=r"a\.csv:22: a token id"):
        load(path, TOKENIZER)
    assert not workers_left()


def test_what_a_worker_cannot_take_or_finish_is_done_here():
    def double(item):
        if item == 5 and os.getpid() != here:
            os._exit(1)
        return item * 2 if isinstance(item, int) else "lock"

    here = os.getpid()
    results = list(prepare.map_on_cores(double, iter([0, threading.Lock(), *range(2, 20)])))
    assert results == [0, "lock", *range(4, 40, 2)]


def test_workers_end_when_their_parent_is_killed():
    def parent():
        for _ in prepare.map_on_cores(abs, iter(range(100))):
            os.kill(os.getpid(), signal.SIGKILL)

    reader, writer = multiprocessing.Pipe(duplex=False)
    (process := multiprocessing.get_context("fork").Process(target=parent)).start()
    writer.close()
    assert reader.poll(60)  # the pipe ends once no process holds it
    process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.full
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_script_without_a_main_guard_runs_once_a_rank(ranks, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os, torch, fstep\nfrom tests.data.examples import TOKENIZER\nprint('began')\n"
        "if 'RANK' in os.environ:\n    torch.distributed.init_process_group('gloo')\n"
        f"rows = [{{'text': f'{ranks} one {{n}}'}} for n in range(5000)]\n"
        "print('got', len(fstep.data.load(rows, TOKENIZER)))\n"
    )
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, *torchrun * (ranks > 1), script]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert (done.stdout.count("began"), done.stdout.count("5000")) == (ranks, ranks), done.stderr


@pytest.mark.parametrize("added", [[], ["<|im_start|>u7"]])
def test_a_shared_opening_gives_the_tokens_of_each_text_alone(added):
    source = small_tokenizer()
    source.add_tokens(added)
    tokenizer, opening = Tokenizer(source), "<|im_start|>system é one<|im_end|>\n<|im_start|>u"
    texts = [Text(f"{opening}{n} yes é", [(len(opening) + 2, len(opening) + 7, 1.0)]) for n in range(20)]
    assert tokenizer._shared_opening(texts)[1]
    assert tokenizer.marked(texts) == [tokenizer.marked([text])[0] for text in texts]
