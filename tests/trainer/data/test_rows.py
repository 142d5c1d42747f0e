import bz2
import gzip
import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from trainer.config.schema import Config
from trainer.data import files
from trainer.data.rows import MAX_PROMPT_CHARACTERS, read_rows
from trainer.errors import InputError

QUESTIONS = ["Zoë has 2 apples.\u2028How many?", "[1, 2] has how many items?"]
RECORDS = [
    {
        "data_source": "sums",
        "prompt": [{"role": "user", "content": question}],
        "reward_model": {"ground_truth": "2"},
        "extra_info": {"index": index},
    }
    for index, question in enumerate(QUESTIONS)
]


def lines(records=RECORDS, end="\n"):
    return "".join(json.dumps(record, ensure_ascii=False) + end for record in records)


def with_prompts(form):
    return lines([record | {"prompt": form(text)} for record, text in zip(RECORDS, QUESTIONS, strict=True)])


def with_columns(**columns):
    return lines([record | columns for record in RECORDS])


def with_content(*parts):
    return with_prompts(lambda _: [{"role": "user", "content": list(parts)}])


def nested_as(form):
    nested = ("prompt", "reward_model", "extra_info")
    return lines([record | {name: form(record[name]) for name in nested} for record in RECORDS])


def parquet(records=RECORDS):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(records), sink)
    return sink.getvalue().to_pybytes()


def without(column):
    return [{key: value for key, value in record.items() if key != column} for record in RECORDS]


def read(folder, name, content, values=None):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_rows([str(folder / name)], Config().with_values(values or {})))


ORDINARY = {
    "clean.parquet": parquet(),
    "parquet_without_a_suffix": parquet(),
    "clean.jsonl": lines(),
    "array.json": json.dumps(RECORDS, indent=2),
    "lines.json": lines(),
    "windows.JSONL": lines(end="\r\n\r\n").encode("utf-8-sig"),
    "powershell.jsonl": lines().encode("utf-16"),
    "joined.jsonl": b"".join(lines([record]).encode("utf-8-sig") for record in RECORDS),
    "strings.jsonl": with_prompts(str),
    "roles.jsonl": with_prompts(lambda text: [{"role": "User ", "content": text, "name": None}]),
    "parts.jsonl": with_prompts(lambda text: [{"role": "user", "content": [{"type": "text", "text": text}]}]),
    "json_text.jsonl": with_prompts(lambda text: json.dumps([{"role": "user", "content": text}])),
    "all_as_json_text.jsonl": nested_as(lambda value: " " + json.dumps(value, indent=1)),
    "all_as_python_text.jsonl": nested_as(str),
    "encoded_twice.jsonl": nested_as(lambda value: json.dumps(json.dumps(value))),
    "one_message_as_text.jsonl": with_prompts(lambda text: str({"role": "user", "content": text})),
    "tuple_as_text.jsonl": with_prompts(lambda text: str(({"role": "user", "content": text},))),
    "no_media.jsonl": with_columns(images=[], videos=None, audios="[]", image={"bytes": None, "path": None}),
    "no_media.parquet": parquet([record | {"images": []} for record in RECORDS]),
    "container_image.jsonl": with_columns(image="python:3.12"),
    "clean.jsonl.gz": gzip.compress(lines().encode()),
    "joined.jsonl.gz": b"".join(gzip.compress(lines([record]).encode()) for record in RECORDS),
    "array.json.bz2": bz2.compress(json.dumps(RECORDS).encode()),
    "clean.jsonl.zst": pa.compress(lines().encode(), "zstd", asbytes=True),
    "clean.parquet.gz": gzip.compress(parquet()),
    "unpacked_by_a_browser.jsonl.gz": lines(),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_files_read_as_clean_ones(tmp_path, name):
    rows = read(tmp_path, name, ORDINARY[name])
    assert [(row.messages, row.data_source, row.ground_truth, row.extra_info) for row in rows] == [
        (record["prompt"], "sums", "2", record["extra_info"]) for record in RECORDS
    ]
    assert rows[1].origin == f"{tmp_path / name}, row 2"


BAD = {
    "cut.parquet": (parquet()[:-40], "cut short"),
    "zeroed.parquet": (b"PAR1" + bytes(200) + parquet()[204:], "damaged"),
    "cut.jsonl": (lines()[:-20], "line 2"),
    "empty.jsonl": ("", "no rows"),
    "latin.jsonl": (lines().encode("cp1252", "ignore"), "line 1 is not UTF-8"),
    "table.csv": ("prompt\nhello\n", "not a .parquet, .json or .jsonl"),
    "strings.json": ('["hello"]', "row 1 is not an object"),
    "deep.json": ("[" * 100_000, "recursion"),
    "twice.jsonl": ('{"prompt": "a", "prompt": "b"}', "'prompt' twice"),
    "no_prompt.parquet": (parquet(without("prompt")), r"'prompt' \(data.prompt_key\).*extra_info"),
    "no_source.parquet": (parquet(without("data_source")), "data.reward_fn_key"),
    "no_truth.parquet": (parquet(without("reward_model")), "reward_model.ground_truth"),
    "null.jsonl": (lines([RECORDS[0], RECORDS[1] | {"prompt": None}]), "row 2: the column 'prompt' is null"),
    "blank.jsonl": (with_prompts(lambda text: " "), "row 1: the prompt is empty"),
    "number.jsonl": (with_prompts(len), "neither a string nor a list"),
    "image.jsonl": (with_prompts(lambda _: [{"role": "user", "content": [{"type": "image"}]}]), "not text"),
    "half_an_emoji.jsonl": (json.dumps(RECORDS[0] | {"prompt": "\ud83d"}), "surrogate"),
    "cut.jsonl.gz": (gzip.compress(lines().encode())[:-20], "Truncated"),
    "cut.json": (json.dumps(RECORDS)[:-1], "cut short"),
    "two_arrays.json": (json.dumps(RECORDS) * 2, "More text follows"),
    "cut_chat.jsonl": (
        with_columns(prompt=str(RECORDS[0]["prompt"])[:-5]),
        "row 1: .*messages stored as text",
    ),
    "cut_tuple.jsonl": (with_columns(prompt=str(tuple(RECORDS[0]["prompt"]))[:-5]), "stored as text"),
    "wrapped_chat.jsonl": (with_columns(prompt=str({"messages": RECORDS[0]["prompt"]})), "stored as text"),
    "sharegpt.jsonl": (with_columns(prompt="[{'from': 'human', 'value': 'Hi'}]"), "messages stored as text"),
    "elided.jsonl": (
        with_columns(extra_info=str({"a": np.arange(2000)})),
        "'extra_info' is a mapping stored",
    ),
    "code.jsonl": (with_columns(reward_model="{'ground_truth': len('ab')}"), "'reward_model' is a mapping"),
    "images.jsonl": (with_columns(images=[{"path": "a.png"}]), "row 1: images are not supported.*'images'"),
    "images.parquet": (parquet([RECORDS[0] | {"images": [{"bytes": b"PNG"}]}]), "images are not supported"),
    "images_as_text.jsonl": (with_columns(images="['a.png']"), "images are not supported"),
    "image_file.jsonl": (with_columns(image="a.png"), "images are not supported"),
    "image_base64.jsonl": (with_columns(prompt="<image> Why?", image="iVBORw0K"), "images are not supported"),
    "image_urls.parquet": (parquet([RECORDS[0] | {"image_urls": ["a.png"]}]), "images are not supported"),
    "pixel_values.jsonl": (with_columns(pixel_values=[[0.5]]), "images are not supported"),
    "cut_message.jsonl": (with_columns(prompt="{'role': 'user', 'content': 'Wha"), "cut short"),
    "audio_file.jsonl": (with_columns(audio_file="a.wav"), "audio is not supported"),
    "videos.jsonl": (with_columns(videos=["a.mp4"]), "videos are not supported"),
    "audios.jsonl": (with_columns(audios=["a.wav"]), "audio is not supported"),
    "video_part.jsonl": (with_content({"type": "video", "text": ""}), "videos are not supported"),
    "audio_part.jsonl": (with_content({"type": "input_audio"}), "audio is not supported"),
    "untyped_part.jsonl": (with_content({"text": "Why?", "image": "a.jpg"}), "images are not supported"),
    "message_images.jsonl": (
        with_columns(prompt=[{"role": "user", "content": "Why?", "images": ["a"]}]),
        "images are not supported",
    ),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name):
    content, cause = BAD[name]
    with pytest.raises(InputError, match=f"(?s){name}.*{cause}"):
        read(tmp_path, name, content)


def test_a_missing_file_is_named():
    with pytest.raises(InputError, match=r"nowhere\.parquet: No such file"):
        list(read_rows(["nowhere.parquet"], Config()))


def test_a_reward_model_needs_only_the_prompts(tmp_path):
    values = {"data.prompt_key": "question", "reward.reward_model.enable": True}
    [row] = read(tmp_path, "questions.parquet", parquet([{"question": "Why?"}]), values)
    assert (row.messages[0]["content"], row.data_source, row.ground_truth) == ("Why?", "unknown", None)


def test_a_table_that_pandas_took_through_csv_reads_as_its_parquet_file(tmp_path):
    chat = [{"role": "system", "content": 'It\'s "{a} {b}" \\frac\n'}, {"role": "user", "content": "} {"}]
    extra_info = {"tests": ["a", "b"], "sizes": [1, 2], "cases": [{"x": 0.5}, {"x": -1.0}], "note": None}
    content = parquet([RECORDS[0] | {"prompt": chat, "extra_info": extra_info}])
    table = pd.read_csv(io.StringIO(pd.read_parquet(io.BytesIO(content)).to_csv(index=False)))
    assert "}\n {" in table.prompt[0] and "array(" in table.extra_info[0]
    [row] = read(tmp_path, "rows.jsonl", table.to_json(orient="records", lines=True))
    assert (row.messages, row.ground_truth, row.extra_info) == (chat, "2", extra_info)


def test_numpy_scalars_in_text_become_plain_values(tmp_path):
    text = str({"index": np.int64(3), "hard": np.True_, "name": np.str_("a"), "limit": -np.inf})
    row, _ = read(tmp_path, "rows.jsonl", with_columns(extra_info=text))
    assert row.extra_info == {"index": 3, "hard": True, "name": "a", "limit": float("-inf")}


@pytest.mark.parametrize("text", ["[1, 2]", '{"a": 1}', '[{"name": "Al"}] as CSV?', "{x | x > 0}", '"[1]"'])
def test_text_that_is_no_chat_stays_text(tmp_path, text):
    row, _ = read(tmp_path, "rows.jsonl", with_columns(prompt=text, reward_model={"ground_truth": text}))
    assert (row.messages, row.ground_truth) == ([{"role": "user", "content": text}], text)


def test_the_limit_on_characters_counts_all_of_a_prompts_messages(tmp_path):
    half = {"role": "user", "content": "a" * (MAX_PROMPT_CHARACTERS // 2)}
    records = [RECORDS[0] | {"prompt": [half, half, *more]} for more in ([], [half | {"content": "a"}])]
    with pytest.raises(
        InputError, match=r"row 2: the prompt has 10,000,001 characters.* limit of 10,000,000"
    ):
        read(tmp_path, "rows.jsonl", lines(records))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_json_reads_the_same_wherever_a_read_ends(tmp_path, monkeypatch, encoding):
    extra_info = {"a": [True, None, float("-inf"), -1.5e-7, "😀\\"]}
    records = [record | {"extra_info": extra_info} for record in RECORDS]
    broken = json.dumps(records, indent=1).replace('"2"', "two")
    with pytest.raises(json.JSONDecodeError) as whole:
        json.loads(broken)
    for size in range(1, 64):
        monkeypatch.setattr(files, "READ_BYTES", size)
        for text in (lines(records), json.dumps(records)):
            rows = read(tmp_path, "rows.json", text.encode(encoding))
            assert [(row.messages, row.extra_info) for row in rows] == [
                (record["prompt"], extra_info) for record in records
            ]
        with pytest.raises(InputError, match=rf"line {whole.value.lineno}, column {whole.value.colno}\)"):
            read(tmp_path, "rows.json", broken.encode(encoding))


@pytest.mark.slow
def test_a_nested_parquet_column_of_over_2_gb_is_read(tmp_path):
    """It lies in one row group, which Arrow cannot read whole."""
    count, tests = 2200, "t" * 1_000_000
    part = pa.Table.from_pylist([RECORDS[0] | {"extra_info": {"tests": tests}}] * 10)
    pq.write_table(pa.concat_tables([part] * (count // 10)), tmp_path / "large.parquet")
    rows = read_rows([str(tmp_path / "large.parquet")], Config())
    assert sum(row.extra_info["tests"] == tests for row in rows) == count
