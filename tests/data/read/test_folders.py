import gzip
import re

import pyarrow
import pytest

from fstep.data import Corpus, load
from fstep.data.loader import resolve
from fstep.errors import InputError
from tests.data.examples import TOKENIZER
from tests.runs import assert_same_run, make_config, train


def fill(folder, names):
    for name in names:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = b"text\none two\n" if ".csv" in name else b'{"text": "one two"}\n'
        path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return folder


def files_of(source, folder, output=None):
    _, (corpus,) = resolve(source, None, "data.path", {}, output)
    return [source.name.removeprefix(f"{folder}/") for source in corpus.sources]


@pytest.mark.parametrize(
    ("train_name", "held_out", "split"),
    [
        ("train.jsonl", "test.jsonl", "test"),
        ("data/train-00000-of-00001.jsonl.gz", "data/validation-00000-of-00001.jsonl.gz", "validation"),
        ("train/a.csv", "dev/a.csv", "dev"),
        ("chats.jsonl", "chats_eval.jsonl", "eval"),
        ("SumsTrain.jsonl", "SumsTest2.jsonl", "test"),
        ("all.jsonl", "held-out.jsonl", "test"),
        ("wiki.train.txt", "wiki.valid.txt", "validation"),
        ("book.txt", "val.txt", "val"),
    ],
)
def test_a_folder_or_glob_of_several_splits_is_refused_until_one_is_chosen(train_name, held_out, split, tmp_path):
    fill(tmp_path, [train_name, held_out])
    for path in (str(tmp_path), f"{tmp_path}/**/*"):
        with pytest.raises(InputError, match=rf'holds the splits .*{re.escape(held_out)}.*split = "train"'):
            load(path, TOKENIZER)
        assert files_of(Corpus(path=path, split="train"), tmp_path) == [train_name]
        assert files_of(Corpus(path=path, split=split), tmp_path) == [held_out]
        assert files_of(Corpus(path=path, split="all"), tmp_path) == sorted([train_name, held_out])
    summary = load(Corpus(path=str(tmp_path), split="train"), TOKENIZER).summary()
    assert f"left out (not of the split train): {held_out}" in summary


@pytest.mark.parametrize(
    "names",
    [
        ["contest.jsonl", "latest.jsonl", "values.jsonl", "devices.csv"],
        ["guide.md", "test_plan.md", "dev-notes.txt"],
        ["test-0.jsonl", "test-1.jsonl"],
    ],
)
def test_names_that_only_resemble_a_split_or_are_all_of_one_are_read(names, tmp_path):
    assert files_of(fill(tmp_path / "test", names), tmp_path / "test") == sorted(names)


def test_a_folders_compressed_files_are_read(tmp_path):
    fill(tmp_path, ["a.jsonl"])
    (tmp_path / "b.jsonl.zst").write_bytes(pyarrow.compress(b'{"text": "three"}\n', "zstd", asbytes=True))
    examples = load(tmp_path, TOKENIZER)
    assert (len(examples), "b.jsonl.zst" in examples.summary()) == (2, True)


def test_the_summary_names_the_files_that_are_read_and_left(tmp_path):
    parts = [f"part-{n}.jsonl" for n in range(5)]
    others = ["notes.txt", "sheet.xlsx", "requirements.txt", "README.md", ".git/HEAD", "_old.jsonl", "config.json"]
    others += ["base/tokenizer_config.json", "base/merges.txt", "old/run.json", "old/config.json", "old/metrics.jsonl"]
    folder = fill(tmp_path / "data", parts + others)
    (folder / "more").symlink_to(fill(tmp_path / "elsewhere", ["a.jsonl"]))
    for path in (folder, f"{folder}/*"):
        said = dict(line.strip().split(": ", 1) for line in load(path, TOKENIZER).summary().splitlines())
        linked = path != folder  # a glob names the link itself
        assert said["files read"].endswith(f"{3 if linked else 2} more" + "; notes.txt" * linked)
        assert "notes.txt" in said["files read"] and "part-0.jsonl" in said["files read"]
        assert said["left out (a format that is not read)"] == "sheet.xlsx"
        assert (said["left out (a model)"], said["left out (a run's output)"]) == ("base/", "old/")
        named = {"requirements.txt", "README.md", "_old.jsonl", "config.json"} | (set() if linked else {".git/"})
        assert set(said["left out (not data, by its name)"].split(", ")) == named
        assert said.get("left out (a link to a folder)") == (None if linked else "more/")
    assert files_of(folder / "old/metrics.jsonl", folder) == ["old/metrics.jsonl"]
    with pytest.raises(InputError, match=r"holds no data files.*a run's output\): old/"):
        load(f"{folder}/**/m*.jsonl", TOKENIZER)


@pytest.mark.parametrize("pattern", ["", "/**/*.jsonl"])
def test_a_run_whose_output_lies_in_its_data_resumes(pattern, tmp_path):
    arguments = make_config(tmp_path), f"data.path={tmp_path}{pattern}"
    train(*arguments, "--stop-after=1")
    train(*arguments)
    train(arguments[0], f"output={tmp_path}/named")
    assert_same_run(tmp_path / "run", tmp_path / "named")


def test_a_corpus_may_name_its_files(tmp_path):
    fill(tmp_path, ["a/train.jsonl", "b/train.jsonl", "test.jsonl", "package.json"])
    named = ["package.json", "b/train.jsonl", "test.jsonl"]
    assert files_of(Corpus(path=str(tmp_path), files=named), tmp_path) == sorted(named)
    with pytest.raises(InputError, match=r"has no data file c\.jsonl"):
        files_of(Corpus(path=str(tmp_path), files=["c.jsonl"]), tmp_path)
    with pytest.raises(InputError, match="without `split`"):
        files_of(Corpus(path=str(tmp_path), files=named, split="train"), tmp_path)
