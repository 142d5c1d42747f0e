"""Reading the records of a parquet, JSON or JSON Lines file, a few at a time."""

import codecs
import hashlib
import json
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from trainer.errors import InputError

Record = dict[str, Any]
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
FORMAT_SUFFIXES = (".parquet", *JSON_SUFFIXES)
COMPRESSION_SUFFIXES = (".gz", ".gzip", ".bz2", ".zst")
COMPRESSION_MARKS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\x28\xb5\x2f\xfd": "zstd"}
READ_BYTES = 1 << 20
PARQUET_BATCH_ROWS = 32  # Arrow holds at most 2 GB of a nested column in one batch
NOT_SPACE = re.compile(r"[^\s\ufeff]")  # files joined with cat have a BOM in the middle
LONGEST_JSON_WORD = len(r"\ud83d\ude00")


def read_records(name: str, columns: Collection[str]) -> Iterator[Record]:
    """Yield the file's rows. Parquet columns that are not in ``columns`` are left unread, and hold None."""
    path = Path(name).expanduser()
    suffix = uncompressed_name(path).suffix.lower()
    with _reading(name):
        with _decompressed(path) as stream:
            start = stream.read(4)
        if start == b"PAR1" or suffix == ".parquet":
            yield from _parquet(path, columns)
        elif suffix in JSON_SUFFIXES:
            with _decompressed(path) as stream:
                yield from _json(_JsonReader(stream, json.detect_encoding(start)))
        else:
            raise ValueError("it is not a .parquet, .json or .jsonl file")


def file_digest(name: str) -> str:
    """The SHA-256 of a data file's bytes."""
    with _reading(name), Path(name).expanduser().open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def uncompressed_name(path: Path) -> Path:
    """The path without a compression suffix such as ``.gz``."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read the data file {name}: {error.strerror or error}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"Cannot read the data file {name}: {error}.") from error


def _compression(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(4)
    return next((codec for mark, codec in COMPRESSION_MARKS.items() if start.startswith(mark)), None)


def _decompressed(path: Path) -> IO[bytes]:
    import pyarrow as pa

    return pa.input_stream(path.open("rb"), compression=_compression(path))


@contextmanager
def _seekable(path: Path) -> Iterator[Path]:
    """The file itself, or a decompressed copy of it."""
    if _compression(path) is None:
        yield path
        return
    with _decompressed(path) as stream, tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.flush()
        yield Path(copy.name)


def _parquet(path: Path, columns: Collection[str]) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with _seekable(path) as plain:
        try:
            with pq.ParquetFile(plain, buffer_size=READ_BYTES, pre_buffer=False) as file:
                unread = dict.fromkeys(file.schema_arrow.names)
                wanted = [name for name in unread if name in columns] or None
                for batch in file.iter_batches(PARQUET_BATCH_ROWS, columns=wanted, use_threads=False):
                    for record in batch.to_pylist(maps_as_pydicts="strict"):
                        yield unread | record
        except (pa.ArrowException, OSError, KeyError) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise ValueError(f"it is cut short, damaged or not parquet ({reason})") from error


class _JsonReader:
    """Reads JSON values from a stream, holding little more of its text than the current value."""

    def __init__(self, stream: IO[bytes], encoding: str) -> None:
        self._stream = stream
        self._characters = codecs.getincrementaldecoder(encoding)()
        self._values = json.JSONDecoder(object_pairs_hook=_unique_keys)
        self._text, self._position = "", 0
        self._line, self._column = 1, 1  # where the held text starts in the file

    def at_end(self) -> bool:
        """Pass over white space, and say whether nothing is left."""
        while not (found := NOT_SPACE.search(self._text, self._position)):
            self._position = len(self._text)
            if not self._read_more():
                return True
        self._position = found.start()
        return False

    def take(self, mark: str) -> bool:
        """Pass over this punctuation mark if it comes next, and say whether it did."""
        found = not self.at_end() and self._text[self._position] == mark
        self._position += found
        return found

    def value(self) -> Any:
        """Parse the next JSON value, reading more of the stream until it is complete."""
        self.at_end()
        while True:
            try:
                value, self._position = self._values.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                near_end = len(self._text) - error.pos <= LONGEST_JSON_WORD
                if not ((near_end or error.msg.startswith("Unterminated")) and self._read_more()):
                    raise self.error(error.msg, error.pos) from error
            else:
                return value

    def error(self, reason: str, position: int | None = None) -> ValueError:
        line, column = self._place(self._position if position is None else position)
        return ValueError(f"it is cut short or not valid JSON ({reason}: line {line}, column {column})")

    def _place(self, position: int) -> tuple[int, int]:
        if lines := self._text.count("\n", 0, position):
            return self._line + lines, position - self._text.rindex("\n", 0, position)
        return self._line, self._column + position

    def _read_more(self) -> bool:
        """Read more text, at least doubling what is unparsed so that a long value is parsed few times."""
        content = self._stream.read(max(READ_BYTES, len(self._text) - self._position))
        try:
            more = self._characters.decode(content, final=not content)
        except UnicodeDecodeError as error:
            line = self._place(len(self._text))[0] + error.object.count(b"\n", 0, error.start)
            raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from error
        if content:
            self._line, self._column = self._place(self._position)
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(content)


def _json(reader: _JsonReader) -> Iterator[Record]:
    for number, record in enumerate(_json_values(reader), 1):
        if not isinstance(record, dict):
            raise ValueError(f"row {number} is not an object with named columns")
        yield record


def _json_values(reader: _JsonReader) -> Iterator[Any]:
    """The items of one array, or one value after another, whatever the suffix says."""
    if not reader.take("["):
        while not reader.at_end():
            yield reader.value()
        return
    if not reader.take("]"):
        yield reader.value()
        while reader.take(","):
            yield reader.value()
        if not reader.take("]"):
            raise reader.error("Expecting ',' or ']'")
    if not reader.at_end():
        raise reader.error("More text follows the array of rows")


def _unique_keys(pairs: list[tuple[str, Any]]) -> Record:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {key!r} twice")
    return record
