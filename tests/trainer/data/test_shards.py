import gzip
from pathlib import Path

import pytest

from trainer.config.schema import Data
from trainer.data.shards import find_files
from trainer.errors import InputError

ROW = b'{"prompt": "Why?"}\n'


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(ROW) if path.suffix == ".gz" else ROW)


def train_files(*names, val=()):
    return find_files(Data(train_files=names, val_files=val))[0]


@pytest.mark.parametrize("name", ["set", "set/", "set/*", "set/**", "s?t", "set/**/part-*"])
def test_shards_come_in_natural_order_without_stray_files(name):
    shards = ["set/a/part-3.json", "set/part-1.jsonl", "set/part-2.jsonl.gz", "set/part-10.jsonl"]
    strays = ["README.md", "LICENSE", "_SUCCESS", ".part-1.jsonl.crc", "._part-1.jsonl", "dataset_info.json"]
    write(
        *reversed(shards), *(f"set/{stray}" for stray in [*strays, "_temporary/part-4.jsonl", ".git/config"])
    )
    Path("set/part-5.jsonl").touch()
    assert train_files(name) == shards


def test_listed_names_keep_their_order_and_a_file_is_not_a_pattern(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("b[1].jsonl", "b1.jsonl", "a[2]/x.jsonl")
    assert train_files("b[1].jsonl", "a[2]", "~/b?.jsonl") == [
        "b[1].jsonl",
        "a[2]/x.jsonl",
        f"{tmp_path}/b1.jsonl",
    ]


@pytest.mark.parametrize("name", ["set", "set/**/*.jsonl"])
@pytest.mark.parametrize(
    "files",
    [
        ("train.jsonl", "test.jsonl"),
        ("train-00000-of-00001.jsonl", "validation-00000-of-00001.jsonl"),
        ("train/0.jsonl", "dev/0.jsonl"),
        ("sums.jsonl", "gsm8k_Val.jsonl"),
    ],
)
def test_training_and_held_out_files_are_never_joined_unasked(name, files):
    write(*(paths := [f"set/{file}" for file in files]))
    with pytest.raises(InputError, match=f"data.train_files: .* mixes .*{paths[0]} and {paths[1]}"):
        train_files(name)
    assert train_files(*paths) == paths


def test_a_validation_file_in_the_training_folder_is_held_out():
    write("set/sums.jsonl", "set/aime.jsonl")
    with pytest.raises(InputError, match=r"mixes .*aime\.jsonl"):
        train_files("set", val=["./set/aime.jsonl"])
    assert len(train_files("set", val=["set"])) == 2


def test_a_validation_folder_may_mix_anything_but_training_files():
    write("set/aime.jsonl", "set/gsm8k_test.jsonl")
    assert len(find_files(Data(val_files=["set"]))[1]) == 2
    write("set/gsm8k_train.jsonl")
    with pytest.raises(InputError, match=r"data\.val_files: set mixes"):
        find_files(Data(val_files=["set"]))


def test_only_whole_words_below_the_named_folder_name_a_split():
    write("test/contest.jsonl", "test/train.jsonl", "test/interval.jsonl")
    assert len(train_files("test")) == 3


@pytest.mark.parametrize(
    ("files", "name", "cause"),
    [
        (["README.md"], "set", "set has no .parquet"),
        (["a.jsonl"], "set/*.parquet", r"\*.parquet has no .parquet"),
        (["0.jsonl", "1.csv"], "set", "includes set/1.csv, which is not"),
        (["0.jsonl", "1.jsonl.part"], "set", "includes set/1.jsonl.part, which is not"),
        (["0.jsonl", "0.jsonl.gz"], "set", "both set/0.jsonl and set/0.jsonl.gz"),
        (["0.jsonl", "1.parquet"], "set", "set/1.parquet: it is cut short"),
    ],
)
def test_a_folder_that_would_lose_or_repeat_rows_is_refused(files, name, cause):
    write(*(f"set/{file}" for file in files))
    with pytest.raises(InputError, match=cause):
        train_files(name)
