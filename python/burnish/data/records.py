"""A temporary file of byte records, which keeps rows and tokens out of memory."""

import os
import tempfile
import weakref
from array import array

from burnish.errors import BurnishError


class RecordFile:
    """A list of byte strings in an unnamed file. It takes eight bytes of memory for each record."""

    def __init__(self) -> None:
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        except OSError as error:
            raise _cannot_write(error) from error
        # Closing the buffered file would try again to write to a full disk.
        weakref.finalize(self, self._file.raw.close)
        self._offsets = array("q", [0])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> bytes:
        index = range(len(self))[index]
        start, end = self._offsets[index : index + 2]
        self.flush()
        return os.pread(self._file.fileno(), end - start, start)

    def append(self, record: bytes) -> None:
        try:
            self._offsets.append(self._offsets[-1] + self._file.write(record))
        except OSError as error:
            raise _cannot_write(error) from error

    def flush(self) -> None:
        try:
            self._file.flush()
        except OSError as error:
            raise _cannot_write(error) from error


def _cannot_write(error: OSError) -> BurnishError:
    # `gettempdir` would raise again if it has found no usable folder.
    folder = tempfile.tempdir or os.environ.get("TMPDIR", "/tmp")
    return BurnishError(
        f"Cannot write the dataset's temporary file in {folder}: {error.strerror or error}. "
        "Free some space there, or set TMPDIR to a folder with more room."
    )
