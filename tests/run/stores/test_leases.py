"""One job at a time writes to a run in an object store."""

import os
import signal

import pytest

from fstep.run.callbacks import Control
from fstep.storage import lease
from fstep.storage.store import Store
from tests.run.stores.jobs import assert_stored_as, at_step, job, until
from tests.runs import call, settings

full = pytest.mark.full


def test_a_lease_that_is_not_renewed_goes_to_the_next_job_for_good(url, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.1)
    first = lease.Lease(Store(url), "first", print)
    second = lease.Lease(Store(url), "second", print)
    second.release()
    with pytest.raises(lease.LostError):
        first.renew()


def test_of_two_jobs_that_find_the_lease_free_one_gets_it(url):
    first, second = Store(url), Store(url)
    first.create("file", b"first")
    second.create("file", b"second")
    assert second.read("file") == b"first"


@full
def test_a_second_job_is_refused_while_the_first_lives(bucket, url, config, unbroken, tmp_path, forks):
    def second_job():
        done = job(forks, tmp_path / "other", config, f"output={url}").wait()
        assert done.returncode == 2
        assert f"another run is using {url}" in done.stderr

    call(settings(config, url), callbacks=[at_step(3, second_job)])
    assert_stored_as(bucket, unbroken, tmp_path)


@full
def test_a_job_that_was_frozen_writes_nothing_after_another_took_over(bucket, url, config, tmp_path, forks):
    first = job(forks, tmp_path / "other", config, f"output={url}", "train.steps=100000", "checkpoint.every=20")
    until(bucket.steps)
    os.kill(first.process.pid, signal.SIGSTOP)
    try:
        call(settings(config, url, train={"batch_size": 4, "steps": 100000}), callbacks=[lambda _: Control(stop=True)])
        before = {key: bucket.read(key) for key in bucket.names()}
    finally:
        os.kill(first.process.pid, signal.SIGCONT)
        done = first.wait(60)
    assert done.returncode == 2
    assert "another job has taken over" in done.stderr
    after = {key: bucket.read(key) for key in bucket.names()}
    assert len({key for key, _ in before.items() ^ after.items() if ".lease" not in key}) <= 1  # one was under way
