"""The files of a click dataset, in the order in which they are read."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from burnish.data import folders
from burnish.errors import BurnishError
from burnish.notices import notice


def list_files(path: Path, done_file: str | None, wanted: Sequence[str]) -> list[Path]:
    """A folder's come by name, and so by day and hour. Hidden and empty ones are left out.

    Of a folder with several splits, they are those of the first of `wanted` that it has.
    """
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise BurnishError(f"There is no file or folder {path}.")
    found = [file for file in _files_in(path) if file.name != done_file and file.stat().st_size]
    files = folders.without_notes(path, [file for file in found if not folders.is_document(file)])
    folders.mention(found, {"": files})
    if done_file and (
        unfinished := {file.parent for file in files if not (file.parent / done_file).exists()}
    ):
        notice(f"folders with no {done_file} are left out: {', '.join(map(str, sorted(unfinished)))}")
        files = [file for file in files if file.parent not in unfinished]
    if configs := folders.read_configs(path):
        files = _of_split(folders.splits_of_config(path, configs, None), wanted, path, files)
    elif any(names not in ([], ["train"]) for names in folders.split_names(path, files).values()):
        files = _of_split(folders.splits_by_name(path, files), wanted, path, files)
    if not files:
        raise BurnishError(f"{path} has no files of data.")
    return files


def _of_split(splits: folders.Splits, wanted: Sequence[str], folder: Path, files: list[Path]) -> list[Path]:
    split = next((split for split in wanted if split in splits), None)
    if split is None and (len(splits) > 1 or "train" in wanted):
        raise BurnishError(
            f"{folder} has the splits {', '.join(splits)}, but {' or '.join(wanted)} is needed. Name a file."
        )
    chosen = {file.resolve() for file in splits[split or next(iter(splits))]}
    return [file for file in files if file.resolve() in chosen]


def _files_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links are followed, but not round a loop."""
    above = (*above, folder.resolve())
    for path in sorted(folder.glob("[!._]*")):
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in above:
            yield from _files_in(path, above)


def day_of(file: Path, dataset: Path) -> int:
    """YYYYMMDD, if the dataset's folder or one inside it is so named, or else 0."""
    folders = [dataset.name, *file.relative_to(dataset).parts][:-1]
    return next((int(name) for name in folders if re.fullmatch(r"(19|20)[0-9]{6}", name)), 0)
