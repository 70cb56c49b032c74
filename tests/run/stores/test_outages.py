"""Runs whose object store goes away, or that are killed during an upload."""

import os
import random
import re
import shutil
import time

import pytest

from fstep.errors import InputError
from fstep.run import uploads
from fstep.storage.store import Store, StoreError
from tests.run.stores.jobs import assert_stored_as, at_step, finish, launch, output_of, until
from tests.runs import call, settings, train

full = pytest.mark.full


@full
def test_a_run_trains_on_while_the_store_is_away(server, bucket, url, config, unbroken, tmp_path, capsys):
    said = []

    def come_back_after_the_warning():
        until(lambda: said.append(capsys.readouterr().err) or "Until the store answers" in "".join(said))
        server.come_back()

    call(settings(config, url), callbacks=[at_step(1, server.go_away), at_step(6, come_back_after_the_warning)])
    assert_stored_as(bucket, unbroken, tmp_path)


@pytest.fixture
def stranded(server, bucket, url, config, monkeypatch, capsys):
    """What a run said that reached its end while the store was away. The store has step 2."""

    def go_away():
        until(bucket.steps)
        server.go_away()

    with monkeypatch.context() as patch, pytest.raises(InputError) as caught:
        patch.setattr(uploads, "PATIENCE_SECONDS", 0.1)
        call(settings(config, url), callbacks=[at_step(3, go_away)])
    server.come_back()
    return f"{capsys.readouterr().err}{caught.value}"


@full
def test_what_did_not_arrive_is_not_called_saved(stranded, bucket, url, config, unbroken, tmp_path, capsys):
    assert f"not saved in {url}. Its last checkpoint is of step 2" in stranded
    assert "finished" not in stranded
    assert "resumed from step 6" in output_of(capsys, "train", config, f"output={url}")
    assert_stored_as(bucket, unbroken, tmp_path)


@full
def test_steps_that_never_arrived_outlive_another_jobs_turn(stranded, url, config, monkeypatch, tmp_path, capsys):
    with monkeypatch.context() as patch:
        patch.setenv("FSTEP_CACHE", str(tmp_path / "other"))
        train(config, f"output={url}", "--stop-after", 3)
    assert "resumed from step 3" in output_of(capsys, "train", config, f"output={url}")
    assert list(tmp_path.glob("cache/**/kept-run/checkpoints/step-000006/SHA256SUMS"))


@full
def test_a_store_that_is_away_is_never_taken_for_an_empty_one(server, stored):
    server.go_away()
    try:
        with pytest.raises(StoreError, match="Cannot list"):
            Store(stored).list()
    finally:
        server.come_back()


@full
@pytest.mark.parametrize(
    ("ranks", "wiped", "outages"),
    [(1, 1.0, False), (1, 1.0, True), (1, 0.5, True), (2, 1.0, False), (2, 1.0, True)],
)
def test_runs_that_are_killed_end_like_the_unbroken_one(ranks, wiped, outages, server, bucket, config, tmp_path, forks):
    """`wiped` is the share of kills that take the machine's files with them."""
    kills = int(os.environ.get("FSTEP_TEST_KILLS", 10))
    generator = random.Random(f"{ranks} {wiped} {outages} {kills}")
    cache = tmp_path / "cache"
    keys = config, "execution.shard=true", "checkpoint.every=1"
    finish(launch(forks, cache, ranks, *keys, f"output={tmp_path}/local"))

    def begin(run):
        jobs = launch(forks, cache, ranks, *keys, f"output={bucket.url}/{run}")
        until(lambda: re.search("^(run|finished|error)", jobs[0].output("stderr"), re.MULTILINE))
        return jobs, time.monotonic()

    jobs, started = begin("timed")
    finish(jobs)
    seconds = time.monotonic() - started
    landings = []
    while len(landings) < kills:
        run = f"run-{len(landings)}-{generator.getrandbits(20)}"
        for earlier in range(4):
            jobs, _ = begin(run)
            time.sleep(generator.uniform(0, seconds / (1 + earlier / 2)))
            if outages:
                server.go_away()
                time.sleep(generator.uniform(0, 3))
                server.come_back()
                time.sleep(generator.uniform(0, seconds / 2))
            if not jobs[0].process.is_alive():
                finish(jobs)
                break
            for each in jobs:
                each.process.kill()
            for each in jobs:
                each.wait()
            landings.append((max(bucket.steps(run), default=0), len(bucket.names(f"{run}/export/"))))
            if generator.random() < wiped:
                shutil.rmtree(cache)
        finish(begin(run)[0])
        assert_stored_as(bucket, tmp_path / "local", tmp_path, run)
    print(f"{len(landings)} kills. The store's last step and its export's files: {sorted(landings)}")
