"""A hub set, streamed by the real `datasets` from a stand-in on loopback."""

import json
import re
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets.packaged_modules.parquet.parquet import Parquet

from fstep.data import loader
from fstep.errors import InputError
from tests import hub as stand_in
from tests.data.streams import stream_of, walk


class Handler(stand_in._Handler):
    def do_GET(self):
        asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"] or 0)).decode())
        status, headers, body = self.answer(unquote(urlsplit(self.path).path), asked.get("paths", ()))
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_GET

    def answer(self, path, paths):
        hub = self.server
        if "/resolve/" in path and path.endswith(".parquet") and hub.outages:
            hub.outages -= 1
            return 503, {}, b""
        if "/paths-info/" in path:
            listed = json.loads(hub.answer("/owner/set/tree/main")[2])
            return 200, {}, json.dumps([file for file in listed if file["path"] in paths]).encode()
        status, headers, body = hub.answer(re.sub(r"^(/api)?/datasets", "", path))
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or ""):
            return 206, headers, body[int(span[1]) : int(span[2] or len(body)) + 1]
        return status, headers, body


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(stand_in, "_Handler", Handler)
    monkeypatch.setattr(loader, "FIRST_ROWS", (2,))
    settings = {"HF_HUB_OFFLINE": False, "HF_UPDATE_DOWNLOAD_COUNTS": False, "USE_PARQUET_EXPORT": False}
    settings |= {name: 0 for name in vars(datasets.config) if name.endswith("RETRY_INTERVAL")}
    settings |= {name: 2 for name in vars(datasets.config) if name.endswith("MAX_RETRIES")}
    for name, value in (settings | {"HF_DATASETS_CACHE": tmp_path / "sets"}).items():
        monkeypatch.setattr(datasets.config, name, value)
    with stand_in.serving(tmp_path / "cache") as server:
        server.outages = 0
        yield server
    huggingface_hub.HfFileSystem.clear_instance_cache()


def push(hub, folder, card="A set.", word="one"):
    folder.mkdir(exist_ok=True)
    (folder / "README.md").write_text(card)
    for part in range(2):
        rows = [{"text": f"{word if part and not n else 'one'} {n}", "n": 10 * part + n} for n in range(10)]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"train-{part}.parquet", row_group_size=3)
    hub.push("owner/set", folder)
    huggingface_hub.HfFileSystem.clear_instance_cache()  # as a new process would begin


def test_a_hub_set_resumes_after_a_new_card_but_not_after_new_rows(hub, tmp_path):
    push(hub, tmp_path / "set")
    steps = walk(stream_of("owner/set", shuffle_buffer=8), 7)
    assert sorted(example[2]["n"] for window, _ in steps[:5] for example in window) == list(range(20))
    assert "owner/set (train-1.parquet) row 3" in {example[4] for window, _ in steps for example in window}
    push(hub, tmp_path / "set", card="A fine set.")
    again = stream_of("owner/set", shuffle_buffer=8)
    assert again.is_unchanged(steps[-1][1].position) and walk(again, 4, steps[2][1]) == steps[3:]
    push(hub, tmp_path / "set", word="two")
    changed = stream_of("owner/set", shuffle_buffer=8)
    assert changed.stamp() != again.stamp() and not changed.is_unchanged(steps[-1][1].position)


def test_a_resume_reads_no_row_group_before_its_buffer(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("fstep.data.stream.SHUFFLE_BUFFER", 4)
    push(hub, tmp_path / "set")
    stream = stream_of("owner/set", shuffle=False)
    steps, groups, generate = walk(stream, 4), [], Parquet._generate_tables

    def watched(self, files, row_groups_list):
        groups.extend(row_groups_list)
        return generate(self, files, row_groups_list)

    monkeypatch.setattr(Parquet, "_generate_tables", watched)
    stream, place = stream_of("owner/set", shuffle=False), steps[2][1]
    groups.clear()
    assert walk(stream, 1, place) == steps[3:] and groups[0] == (2,)  # the buffer begins at the ninth row
    place.position["spots"][0]["start"]["lanes"][0]["mark"][1:] = 1, 0, 0  # as a library that cuts no file left it
    assert walk(stream, 1, place)[0][0] == steps[3][0]


def test_the_library_retries_a_read_and_a_long_outage_is_named(hub, tmp_path):
    push(hub, tmp_path / "set")
    stream = stream_of("owner/set", shuffle_buffer=8)
    expected = walk(stream, 2)
    hub.outages = 2
    assert walk(stream, 2) == expected and not hub.outages
    hub.outages = 10**6
    with pytest.raises(InputError, match=r"owner/set \(train-\d.parquet\) cannot be read after 0 rows"):
        walk(stream, 2)
