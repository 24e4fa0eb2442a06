"""Finds a model's files, in a folder or on the hub."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub

from burnish.configs.limits import TOO_DEEP, check_size
from burnish.errors import BurnishError
from burnish.logs.progress import downloading

HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download")

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")

_UNREACHABLE = (
    "is not a folder, is not in the cache, and the hub cannot be reached: "
    "check the path, or the connection and HF_HUB_OFFLINE"
)
_UNAVAILABLE = "cannot be fetched from the hub just now: try again later, or give a local folder"
_DENIED = "may not be read with this token: run `hf auth login` or set HF_TOKEN"
# The order matters, because GatedRepoError is a subclass of RepositoryNotFoundError.
_HUB_FAILURES: dict[type[Exception], str] = {
    hub.GatedRepoError: "is gated: accept its terms on the hub, then run `hf auth login` or set HF_TOKEN",
    hub.RepositoryNotFoundError: "is neither a folder nor a model on the hub: check the name, "
    "or run `hf auth login` if it is private",
    hub.RevisionNotFoundError: "has no such revision on the hub: check `revision`",
    hub.HFValidationError: "is neither a folder nor a hub id: check the path",
    hub.LocalEntryNotFoundError: _UNREACHABLE,
    hub.HfHubHTTPError: _UNAVAILABLE,
}


@dataclass(frozen=True)
class ModelFiles:
    """A folder or a hub repository. `options` are those of `HUB_OPTIONS` that the user gave."""

    name: str
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_local(self) -> bool:
        return bool(self.name) and Path(self.name).is_dir()

    def find(self, filename: str) -> Path | None:
        """Returns the file's local path, downloading it if needed, or None if the model has no such file."""
        if self.is_local:
            path = Path(self.name, self.options.get("subfolder") or "", filename)
            return path if path.is_file() else None
        return self._download(filename, is_required=False)

    def require(self, filename: str, advice: str) -> Path:
        # Unlike `find`, this distinguishes an unreachable hub from a missing file.
        path = self.find(filename) if self.is_local else self._download(filename, is_required=True)
        if path is None:
            raise BurnishError(f"The model {self.name!r} has no {filename}: {advice}.")
        return path

    def needs_download(self) -> bool:
        """Whether the weights are neither in a folder nor in the cache."""
        if self.is_local:
            return False
        try:
            ModelFiles(
                self.name, {**self.options, "local_files_only": True, "force_download": False}
            ).weights()
        except BurnishError:
            return True
        return False

    def weights(self) -> list[str]:
        """Returns the paths of all the model's safetensors files."""
        if whole := self.find("model.safetensors"):
            return [str(whole)]
        if index := self.find("model.safetensors.index.json"):
            advice = "copy every shard that its index names"
            return [str(self.require(shard, advice)) for shard in _shard_names(index)]
        advice = "only safetensors are read, so load it with transformers and pass that, or save it again"
        return [str(self.require("model.safetensors", advice))]

    def _download(self, filename: str, *, is_required: bool) -> Path | None:
        try:
            with downloading(filename) as bar:
                path = huggingface_hub.hf_hub_download(self.name, filename, tqdm_class=bar, **self.options)
            return Path(path)
        except hub.RemoteEntryNotFoundError:
            return None
        except hub.LocalEntryNotFoundError as error:
            cause = error.__cause__
            if isinstance(cause, hub.HfHubHTTPError) and cause.response.status_code == 404:
                return None  # A mirror does not say whether the file or the repository is missing.
            if not is_required and self._cache_suffices(filename, cause):
                return None
            raise self._explain_hub_error(error) from error
        except (hub.HfHubHTTPError, ValueError) as error:  # With force_download, any failure is a ValueError.
            raise self._explain_hub_error(error) from error

    def _cache_suffices(self, filename: str, failure: BaseException | None) -> bool:
        """Whether the cache justifies treating a file as absent when the hub cannot be reached."""
        if failure is None or isinstance(failure, hub.OfflineModeIsEnabled):
            return True
        place = {name: self.options.get(name) for name in ("cache_dir", "revision")}
        paths = (str(Path(self.options.get("subfolder") or "", name)) for name in (filename, *_WEIGHTS))
        absent, *weights = (
            huggingface_hub.try_to_load_from_cache(self.name, path, **place) for path in paths
        )
        return absent is not None or any(isinstance(path, str) for path in weights)

    def _explain_hub_error(self, error: Exception) -> BurnishError:
        reason = next((text for kind, text in _HUB_FAILURES.items() if isinstance(error, kind)), None)
        answer = error if isinstance(error, hub.HfHubHTTPError) else error.__cause__
        is_vague = reason in (None, _UNREACHABLE, _UNAVAILABLE)
        if is_vague and isinstance(answer, hub.HfHubHTTPError):
            status = answer.response.status_code
            reason = _DENIED if status in (401, 403) else _UNAVAILABLE
            return BurnishError(f"The hub answered with HTTP {status}. The model {self.name!r} {reason}.")
        return BurnishError(f"The model {self.name!r} {reason or f'cannot be fetched: {error}'}.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = dict(json.loads(path.read_bytes()))
        check_size(values, _members)
    except (ValueError, TypeError, RecursionError) as error:
        reason = TOO_DEEP if isinstance(error, RecursionError) else error
        raise BurnishError(
            f"{path} is not a JSON object that can be read ({reason}): fix it or fetch it again."
        ) from error
    return values


def _members(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise BurnishError(f"{index} has no weight_map: fix it or fetch it again.")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts or not name.endswith(".safetensors"):
            raise BurnishError(
                f"{index} names the shard {name!r}, which is not a safetensors file in the model's folder."
            )
    return names
