"""Assigns the files of a dataset's folder to splits, as its README.md says or else by their names."""

import glob
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from burnish.data.cells import USUAL_COLUMNS
from burnish.data.files import file_type, read_text
from burnish.data.readers import FILE_TYPES, read_json
from burnish.errors import BurnishError
from burnish.notices import notice

Splits = dict[str, list[Path]]

# Only the `datasets` library reads these types.
OTHER_TYPES = (".arrow", ".xml", ".zip", ".tar", ".zst", ".bz2", ".xz", ".lz4")
_DATA_TYPES = (*FILE_TYPES, *OTHER_TYPES, ".feather", ".xlsx", ".xls", ".ods")
# These are skipped silently. Any other file that is not read is named in a warning.
_NEVER_DATA = re.compile(
    r"(readme|licen[cs]e|copying)(\.(txt|md|rst))?|.*\.(py|sh|ipynb)|dataset_infos?\.json"
    r"|~\$.*|__pycache__|__macosx"
)
_DOCUMENT = re.compile(
    r"(notice|citation|changelog|requirements|(readme|licen[cs]e)[-_.]\w+)(\.(txt|rst))?"
    r"|.*\.(md|ya?ml)|config\.json|metrics\.jsonl"
)
_NOTE = re.compile(r"(notes?|notice|requirements|changelog)([-_ ].*)?(\.txt)?|metadata\.\w+")
_CONFIGS = re.compile(r"^configs *:.*(\n([ \t#].*|- .*|-?$))*", re.MULTILINE)
# These are the split names that `datasets` recognises.
_KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}.*")


def is_document(file: Path) -> bool:
    """Whether the file is documentation or a script, and so holds no rows."""
    return bool(_NEVER_DATA.fullmatch(file.name.lower()) or _DOCUMENT.fullmatch(file.name.lower()))


def without_notes(folder: Path, files: Sequence[Path]) -> list[Path]:
    """Drops notes and metadata that lie next to files which are named for splits or have other types."""
    named = {file: names for file, names in split_names(folder, files).items() if names}
    candidates = {
        file for file in files if file_type(file) == ".json" or _NOTE.fullmatch(file.name.lower())
    }.difference(named)
    types = {file_type(file) for file in files if file not in candidates}
    notes = {
        file for file in candidates if types and (named or file_type(file) not in types) and _is_note(file)
    }
    return [file for file in files if file not in notes]


def _is_note(file: Path) -> bool:
    if _NOTE.fullmatch(file.name.lower()):
        return True
    rows = list(islice(read_json(file), 2))
    return len(rows) == 1 and USUAL_COLUMNS.isdisjoint(map(str.lower, rows[0]))


def read_configs(folder: Path) -> dict[str, dict[str, Any]]:
    """Returns the `configs` of the folder's dataset card by name. The default one is also under ""."""
    readme = min(folder.glob("[Rr][Ee][Aa][Dd][Mm][Ee].[Mm][Dd]"), default=folder / "README.md")
    standalone = folder / ".huggingface.yaml"
    has_configs = readme.is_file() and b"configs" in readme.read_bytes().replace(b"\0", b"")
    if not has_configs and not standalone.is_file():
        return {}
    import yaml
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub.repocard import REGEX_YAML_BLOCK

    try:
        text = "".join(text for text, _ in read_text(readme)) if has_configs else ""
        block = REGEX_YAML_BLOCK.search(text)
        card = (block and yaml.safe_load(block[2])) or {}
        # The hub's parser misses a block that is below a comment or has no closing line.
        if "configs" not in card and (lines := _CONFIGS.search(text)):
            card = yaml.safe_load(lines[0])
        if standalone.is_file():
            card |= yaml.safe_load(standalone.read_bytes()) or {}
        configs = MetadataConfigs.from_dataset_card_data(card)
        default = configs.get_default_config_name()
    except (yaml.YAMLError, ValueError, TypeError, AttributeError) as error:
        raise BurnishError(f"Cannot read the configs in {readme}: {' '.join(str(error).split())}") from None
    named = {str(name): config for name, config in configs.items()}
    return named if default is None else named | {"": configs[default]}


def choose_config(folder: Path, configs: dict[str, dict[str, Any]], name: str | None) -> dict[str, Any]:
    if (name or "") not in configs:
        problem = f"has no configuration {name!r}" if name else "has several configurations"
        raise BurnishError(
            f"{folder} {problem}. Its README.md lists: {', '.join(filter(None, configs))}. "
            "Name one as dataset_config, or mark one there as the default."
        )
    return configs[name or ""]


def splits_of_config(folder: Path, configs: dict[str, dict[str, Any]], name: str | None) -> Splits:
    config = choose_config(folder, configs, name)
    base = folder / (config.get("data_dir") or "")
    if config.get("data_files") is None:
        return splits_of_folder(base)
    splits = splits_by_pattern(base, config["data_files"])
    if len(configs.keys() - {""}) == 1:
        warn_unread_files(_files_in(base), splits, f"{folder / 'README.md'} puts them in no split")
    return splits


def splits_by_pattern(folder: Path, data_files: Any) -> Splits:
    """Finds each split's files. `data_files` may have any form that `datasets` accepts."""
    from datasets.data_files import sanitize_patterns

    def matching(pattern: str) -> list[Path]:
        paths = (folder / name for name in sorted(glob.glob(pattern, root_dir=folder, recursive=True)))
        files = [path for path in paths if path.is_file() and not ("*" in pattern and is_document(path))]
        if not files:
            raise BurnishError(f"No file in {folder.absolute()} matches {pattern!r} in data_files.")
        return files

    return {
        split: list(dict.fromkeys(file for pattern in patterns for file in matching(pattern)))
        for split, patterns in sanitize_patterns(data_files).items()
    }


def splits_of_folder(folder: Path) -> Splits:
    """Assigns every data file to exactly one split, or refuses the folder."""
    files = list(_files_in(folder))
    data = [file for file in files if file_type(file) in _DATA_TYPES and file.is_file()]
    data = without_notes(folder, [file for file in data if not is_document(file)])
    if not data:
        raise BurnishError(f"The folder {folder} has no data files, such as {', '.join(FILE_TYPES)}.")
    splits = splits_by_name(folder, data)
    for found in splits.values():
        if 0 < len(texts := [file for file in found if file_type(file) == ".txt"]) < len(found):
            raise _unassigned(
                texts[0],
                "may be either a note or more rows, since it is a text file among files of other types",
            )
    warn_unread_files(files, splits)
    return splits


def splits_by_name(folder: Path, files: Sequence[Path]) -> Splits:
    """Assigns files by names such as train.csv or test/part-0.csv. Without such names, all are `train`."""
    named = split_names(folder, files)
    splits: Splits = {
        split: [] for split in (*_KEYWORDS, *(name for names in named.values() for name in names))
    }
    if not any(named.values()):
        for file in files:
            if set(_splits_named(file.relative_to(folder), loosely=True)) - {"train"}:
                notice(f"{file} is in the train split, since no file beside it is named train.")
                break
        return {"train": list(files)}
    for file, names in named.items():
        if len(names) != 1:
            which = f"both {names[0]} and {names[1]}" if names else "no split, though other files are"
            raise _unassigned(file, f"is named for {which}")
        splits[names[0]].append(file)
    # As in `datasets`, train.csv comes before more_train.csv.
    return {
        split: sorted(
            found, key=lambda file: (file.parent == folder and not file.name.startswith(split), str(file))
        )
        for split, found in splits.items()
        if found
    }


def split_names(folder: Path, files: Sequence[Path]) -> dict[Path, list[str]]:
    """Returns the splits that each file is named for.

    Loose names such as testset and myTest count only next to a train file, since a file called HumanEval may
    be the training data.
    """
    paths = {file: file.relative_to(folder) for file in files}
    exact = {file: _splits_named(path, loosely=False) for file, path in paths.items()}
    loose = {file: exact[file] or _splits_named(path, loosely=True) for file, path in paths.items()}
    found = {name for names in loose.values() for name in names}
    return loose if "train" in found and len(found) > 1 else exact


def _splits_named(file: Path, *, loosely: bool) -> list[str]:
    """Returns the splits that a relative path's folders name or, failing that, that its file name does."""
    if shard := _SHARD.fullmatch(file.as_posix()):
        return [shard[1]]
    for part in (file.parent.as_posix(), file.name):
        words = set(re.split(r"[-._ 0-9/]", part.lower()))
        if loosely:
            pieces = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", part)
            words = {re.sub(r"^data|((data)?set|data|split|file)s?$", "", each.lower()) for each in pieces}
        if splits := [split for split, keywords in _KEYWORDS.items() if words.intersection(keywords)]:
            return splits
    return []


def _unassigned(file: Path, problem: str) -> BurnishError:
    return BurnishError(
        f"{file} {problem}. Rename it or move it out of the folder, or list the files to read "
        "in the configs of a README.md."
    )


def _files_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yields all but hidden and empty files. A folder that is skipped, such as a run's, is yielded itself."""
    above = (*above, folder.resolve())
    for path in sorted(folder.glob("[!.]*")):
        if path.is_file():
            if path.stat().st_size:
                yield path
        elif path.name.startswith("__") or _is_run(path):
            yield path
        elif path.resolve() not in above:
            yield from _files_in(path, above)


def _is_run(folder: Path) -> bool:
    if not (metrics := folder / "metrics.jsonl").is_file():
        return False
    with metrics.open("rb") as file:
        line = file.readline(1 << 16)
    return not line or b'"step"' in line


def warn_unread_files(files: Iterable[Path], splits: Splits, why: str = "they do not look like data") -> None:
    """Warns about the files that are in no split."""
    unread = set(files).difference(*splits.values())
    if left := sorted(file for file in unread if not _NEVER_DATA.fullmatch(file.name.lower())):
        more = f" and {len(left) - 5} more" if len(left) > 5 else ""
        notice(f"These files are not read, since {why}: {', '.join(map(str, left[:5]))}{more}.")
