import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.config.yamlfile import MAX_BYTES, dump_yaml, read_yaml
from trainer.errors import InputError

TEXT = "name: café\nlr: 1e-6\nflag: True\nlist: [1, -2.5E3, 16_384]\n"
DATA = {"name": "café", "lr": 1e-6, "flag": True, "list": [1, -2500.0, 16384]}


def read(folder, content):
    (folder / "file.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_yaml(folder / "file.yaml")


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        f"\ufeff{TEXT}".encode("utf-16-be"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        f"---\n# a comment\n{TEXT}...\n",
        f"{TEXT}---\n",
    ],
)
def test_reads_files_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content) == DATA


def test_text_that_looks_like_an_octal_a_time_or_a_date_stays_text(tmp_path):
    assert read(tmp_path, "[010, 1:30, 2025-01-02]") == ["010", "1:30", "2025-01-02"]


def test_anchors_and_merges(tmp_path):
    assert read(tmp_path, "a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}")["b"] == {"x": 1, "y": 3}


def doubling(template):
    return "a0: &a0 {x: 1}\n" + "".join(template.format(n=n + 1, m=n) for n in range(30))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param("#" * (MAX_BYTES + 1), "256 KiB", id="huge"),
        pytest.param("[" * 100_000, "32 levels", id="deep"),
        pytest.param(doubling("a{n}: &a{n} [*a{m}, *a{m}]\n"), "20,000 values", id="aliases"),
        pytest.param(doubling("a{n}: &a{n} {{<<: [*a{m}, *a{m}]}}\n"), "20,000 values", id="merges"),
        pytest.param(doubling("a{n}: &a{n} [[*a{m}]]\n"), "32 levels", id="deep by aliases"),
        pytest.param(f"a: &a {'x' * 100_000}\nb: [{'*a,' * 100}]", "20,000 values", id="long aliases"),
        ("a: &a [*a]", "inside itself"),
        ("a: *missing", "undefined alias"),
        ("a: 1\nb: 2\na: 3", "a is given twice, on lines 1 and 3"),
        ("a: 1\n---\nb: 2", "2 YAML documents"),
        ("a:\n\tb: 1", "line 2.*tab"),
        ('a: "C:\\data"', "single quotes"),
        ("```yaml\na: 1\n```", "line 1 is a Markdown fence"),
        ("a:\n\xa0\xa0b: 1", "line 2 has a no-break space"),
        ("a:\xa01", "line 1 has a no-break space"),
        ("a: [1, 2", "line 1"),
        ("a: !!int x", "file.yaml"),
        ("a: !!int ''", "file.yaml"),
        ("a: !!bool x", "file.yaml"),
        ("a: 1\nb: café".encode("latin-1"), "line 2 is not UTF-8"),
        (b"a: \x00", "file.yaml"),
    ],
)
def test_refusals_name_the_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content)


def test_never_runs_code(tmp_path):
    with pytest.raises(InputError, match="tag"):
        read(tmp_path, f"a: !!python/object/apply:os.mkdir ['{tmp_path}/made']")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("name", ["missing.yaml", "."])
def test_a_path_that_is_no_file(tmp_path, name):
    with pytest.raises(InputError, match="Cannot read"):
        read_yaml(tmp_path / name)


def test_dumped_text_stays_readable():
    assert dump_yaml({"name": "café"}) == "name: café\n"


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
LOOKALIKES = st.text("0123456789eE.+-_:xno~<=", max_size=6)
TREES = st.recursive(
    SCALARS | LOOKALIKES, lambda v: st.lists(v) | st.dictionaries(LOOKALIKES, v), max_leaves=8
)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(TREES)
def test_what_is_dumped_reads_back(tmp_path_factory, data):
    assert read(tmp_path_factory.getbasetemp(), dump_yaml({"data": data})) == {"data": data}
