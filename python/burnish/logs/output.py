"""The file that a command is asked to write."""

import tempfile
from pathlib import Path

from burnish.errors import BurnishError
from burnish.logs.files import replace_text


def prepare_output(name: str | Path) -> Path:
    """Proves, before the work is done, that the file can be written. Its folder is made."""
    path = Path(name).expanduser()
    if path.is_dir():
        raise _refusal(path, "it is a folder")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise _refusal(path, error.strerror) from error
    return path


def write_output(path: Path, text: str) -> None:
    """A failure leaves an earlier file as it was."""
    try:
        replace_text(path, text)
    except BurnishError as error:  # Its advice is for a run.
        raise _refusal(path, getattr(error.__cause__, "strerror", None)) from error


def _refusal(path: Path, reason: str | None) -> BurnishError:
    return BurnishError(f"{path} cannot be written ({reason}): name another file.")
