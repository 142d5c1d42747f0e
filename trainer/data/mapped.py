"""A read-only sequence of Python values in a memory-mapped Arrow file.

Each value is pickled, because a ground truth or an ``extra_info`` may have another type in every row. The
file's last batch holds the index at which each batch starts, and a note about the whole sequence.
"""

import mmap
import pickle
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, Self, TypeVar, overload

T = TypeVar("T")
BATCH_SIZE = 1 << 20  # bytes or characters


def batches(items: Iterable[T], size_of: Callable[[T], int], most: int | None = None) -> Iterator[list[T]]:
    """Consecutive lists of items. Each ends when it reaches ``BATCH_SIZE``, or has ``most`` items."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= BATCH_SIZE or len(batch) == most:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class MappedSequence(Sequence[T]):
    """Reads a value from the file each time that it is asked for. It outlives the file's handle and name."""

    def __init__(self, file: IO[bytes]) -> None:
        """Raises ``ValueError`` if the file is not whole."""
        import pyarrow as pa

        self._reader = pa.ipc.open_file(pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
        self._starts, self.note = self._read(self._reader.num_record_batches - 1, 0)

    @classmethod
    def write(cls, file: IO[bytes], values: Iterable[T], note: Any = None) -> Self:
        """The note is written last, so it may be filled in while the values are produced."""
        import pyarrow as pa

        schema, starts = pa.schema([("pickled", pa.large_binary())]), [0]
        with pa.ipc.new_file(file, schema) as writer:
            for batch in batches(map(pickle.dumps, values), len):
                writer.write_batch(pa.record_batch([batch], schema=schema))
                starts.append(starts[-1] + len(batch))
            writer.write_batch(pa.record_batch([[pickle.dumps((starts, note))]], schema=schema))
        file.flush()
        return cls(file)

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> T | list[T]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        batch = bisect_right(self._starts, chosen) - 1
        return self._read(batch, chosen - self._starts[batch])

    def __iter__(self) -> Iterator[T]:
        for batch in range(len(self._starts) - 1):
            yield from map(pickle.loads, self._reader.get_batch(batch).column(0).to_pylist())

    def _read(self, batch: int, offset: int) -> Any:
        return pickle.loads(self._reader.get_batch(batch).column(0)[offset].as_py())
