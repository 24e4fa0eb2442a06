"""Identifies the weights in a folder, since a path may be relative and a folder may be used again."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from burnish.models.source import ModelSource
from burnish.models.tensors import stored_tensors
from burnish.runs import contents

_SAMPLES_PER_TENSOR = 256  # They are consecutive, so that only a page or two of each tensor is read.


@dataclass(frozen=True)
class Provenance:
    """`name` is as it was typed. `folder` is its absolute path, or None for a model on the hub."""

    name: str
    folder: str | None
    fingerprint: str | None

    @classmethod
    def of(cls, source: ModelSource) -> Self:
        files = source.adapter_files or source.files
        if not files.is_local:
            return cls(source.name, None, None)
        folder = Path(files.name, files.options.get("subfolder") or "").resolve()
        return cls(source.name, str(folder), folder_fingerprint(folder))

    def find(self) -> Path | None:
        """Returns the folder that has those weights now. They may have been archived."""
        places = [Path(self.folder), Path(self.name).resolve()] if self.folder else []
        places += [run for place in places for run in sorted(place.glob(f"{contents.PREVIOUS_RUNS}/run-*"))]
        return next((at for at in places if at.is_dir() and folder_fingerprint(at) == self.fingerprint), None)


def folder_fingerprint(folder: Path) -> str | None:
    """Hashes a sample of a model's or an adapter's weights, unrounded so that close checkpoints differ."""
    paths = [str(path) for path in contents.weights_in(folder) if path.suffix == ".safetensors"]
    digest = hashlib.sha256()
    for name, tensor in sorted(stored_tensors(paths).items()):
        sample = tensor.flatten()[tensor.numel() // 2 :][:_SAMPLES_PER_TENSOR]
        digest.update(f"{name} {sample.tolist()}".encode())
    return digest.hexdigest() if paths else None
