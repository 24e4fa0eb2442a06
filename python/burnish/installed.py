"""What the build put beside the package: the recipes, and libraries that need one release of torch."""

import importlib
import json
from pathlib import Path
from types import ModuleType

import burnish
from burnish.errors import BurnishError


def installed(pattern: str) -> list[Path]:
    """An editable install has two folders: the source's, and the build's."""
    return sorted(path for folder in burnish.__path__ for path in Path(folder).glob(pattern))


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in installed("recipes/*.yaml")}


def import_library(name: str) -> ModuleType:
    """Under another torch than it was built for, it would fail on a missing symbol, or crash."""
    import torch

    for path in installed("built_for.json"):
        check_torch(json.loads(path.read_bytes()), torch.__version__, torch.version.cuda)
    return importlib.import_module(f"burnish.{name}")


def check_torch(built_for: dict[str, str], version: str, cuda: str | None) -> None:
    release, its_cuda = built_for["torch"], built_for["cuda"]
    if not version.startswith(f"{release}."):
        raise BurnishError(
            f"Burnish was built for torch {release}, but torch {version} is installed: "
            f"run `pip install 'torch=={release}.*'`."
        )
    if its_cuda and its_cuda != (cuda or "").partition(".")[0]:
        raise BurnishError(
            f"Burnish was built for torch with CUDA {its_cuda}, but this torch has "
            f"{f'CUDA {cuda}' if cuda else 'none'}: install that torch, or build Burnish again "
            "beside this one with `pip install --no-build-isolation`."
        )
