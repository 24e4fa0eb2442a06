"""Keeps parsed files and tokenised datasets between runs, each under a hash of all that it depends on."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from burnish.data.cache import RecordFile
from burnish.logs.progress import task
from burnish.notices import notice
from burnish.ranks import current_launch

MAX_BYTES = 16 << 30
# A larger entry might take the room that the run needs for its checkpoints.
MAX_SHARE_OF_FREE_SPACE = 0.25
_HEAD_START_SECONDS = 1.0  # The main process should be the one to build, since only it shows progress.
_ABANDONED_SECONDS = 24 * 3600
_KEY = "[0-9a-f]" * 64


def cache_folder() -> Path | None:
    """Returns None if the user has turned the cache off."""
    given = os.environ.get("BURNISH_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "burnish")
    return None if str(given).lower() in ("off", "0", "false", "no") else Path(os.path.expanduser(given))


def cached(
    key: str | None, build: Callable[[], RecordFile], keeps: Callable[[], bool] = lambda: True
) -> RecordFile:
    """Returns the records stored under `key`, or else builds them, and stores them if `keeps` then says so.

    Of several processes that want the same entry, such as the ranks of a run, one builds and the others wait.
    """
    if key is None or (folder := cache_folder()) is None:
        return build()
    path = folder / f"{key}.records"
    if (found := _read(path)) is not None:
        return found
    if current_launch().rank > 0:
        time.sleep(_HEAD_START_SECONDS)
    with _building(path):
        if (found := _read(path)) is not None:
            return found
        records = build()
        if keeps():
            _write(path, records)
        return records


def _read(path: Path) -> RecordFile | None:
    try:
        # Rows are pickled, so a file that another user wrote could run code.
        records = RecordFile.open(path) if path.stat().st_uid == os.geteuid() else None
    except (OSError, ValueError):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return records


@contextlib.contextmanager
def _building(path: Path) -> Iterator[None]:
    """Waits for any process that is building this entry. The lock only saves work, so it may fail."""
    lock = path.with_suffix(".lock")
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file = held.enter_context(lock.open("ab"))
            try:
                # Unlike flock's, this lock is not inherited by forked workers.
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                held.callback(_remove, lock)
            except (BlockingIOError, PermissionError):
                with task("Waiting for another process to prepare the dataset"):
                    fcntl.lockf(file, fcntl.LOCK_EX)
                file.close()  # If it stored nothing, those that waited must not take turns.
        yield


def _write(path: Path, records: RecordFile) -> None:
    folder, partial = path.parent, None
    try:
        if records.size > min(MAX_BYTES, MAX_SHARE_OF_FREE_SPACE * shutil.disk_usage(folder).free):
            raise OSError("there is too little room")
        _evict(folder, MAX_BYTES - records.size)
        with (
            task("Writing the cache"),
            tempfile.NamedTemporaryFile(
                dir=folder, prefix=path.stem, suffix=".partial", delete=False
            ) as file,
        ):
            partial = Path(file.name)
            records.save(file)
        partial.replace(path)
    except OSError as error:
        notice(
            f"the dataset cannot be cached in {folder} ({error.strerror or error}), so the next run will "
            "prepare it again. Set BURNISH_CACHE to another folder, or to off"
        )
    finally:
        if partial:
            _remove(partial)


def _evict(folder: Path, limit: int) -> None:
    """Removes the least recently used entries. A run that has one open keeps reading it."""
    entries = []
    for path in (*folder.glob(f"{_KEY}.records"), *folder.glob(f"{_KEY}*.partial")):
        with contextlib.suppress(FileNotFoundError):
            entries.append((path.stat(), path))
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        if path.suffix == ".records":
            limit -= status.st_size
        if limit < 0 if path.suffix == ".records" else time.time() - status.st_mtime > _ABANDONED_SECONDS:
            _remove(path)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
