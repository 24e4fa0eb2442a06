"""Updates a checkpoint's manifest of checksums after `on_save` callbacks have written into it."""

import json
from pathlib import Path

import torch
from transformers import TrainerState

from burnish.errors import BurnishError
from burnish.logs.files import replace_text
from burnish.models import EngineModel
from burnish.models.files import read_json
from burnish.models.lora import disk_name
from burnish.models.tensors import stored_tensors
from burnish.runs import contents
from burnish.runs.integrity import file_checksum

_ONLY_BURNISH_WRITES = ("state-*.safetensors", "run.json", "process.json", "optimizer.pt")


def update_manifest(checkpoint: Path, policy: EngineModel) -> None:
    """Accepts new tokenizer and config files, and the same weights saved again. Any other change raises."""
    if not checkpoint.exists():  # A callback may upload it and remove it.
        return
    try:
        manifest = read_json(path := checkpoint / contents.MANIFEST)
        listed, since = manifest["files"], path.stat().st_mtime_ns
        changed = [name for name, entry in listed.items() if _has_changed(checkpoint / name, entry, since)]
        if not changed:
            return
        if own := [name for name in changed if any(map(Path(name).match, _ONLY_BURNISH_WRITES))]:
            raise ValueError(f"it changed {', '.join(own)}")
        TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))
        # A model on the general path resumes from the state files alone.
        if any(name.endswith(".safetensors") for name in changed) and type(policy) is EngineModel:
            changed += _same_weights(checkpoint, policy)
        for name in changed:
            listed.pop(name, None)
            if (checkpoint / name).is_file():
                listed[name] = _describe(checkpoint / name)
    except (OSError, ValueError, TypeError, KeyError, BurnishError) as error:
        raise BurnishError(
            f"An on_save callback damaged {checkpoint} ({error}): have it write to a subfolder or another "
            "folder. To leave out the training state, set save_only_model."
        ) from error
    replace_text(path, json.dumps(manifest, indent=2) + "\n")


def _has_changed(file: Path, entry: dict[str, int], since: int) -> bool:
    """Compares a file with its entry. Files older than the manifest cannot have changed, and are not read."""
    return not file.is_file() or (file.stat().st_ctime_ns >= since and _describe(file) != entry)


def _describe(file: Path) -> dict[str, int]:
    return {"bytes": file.stat().st_size, "crc32": file_checksum(file)}


def _same_weights(checkpoint: Path, policy: EngineModel) -> list[str]:
    """Returns the policy's weight files, after checking that they equal the weights in memory."""
    engine, is_adapter = policy.engine, policy.lora is not None
    if engine.is_distributed:
        raise ValueError("it rewrote the weights of a sharded or pipelined model")
    whole = ("model.safetensors", "model-*-of-*.safetensors")
    paths = contents.matching(checkpoint, ["adapter_model.safetensors"] if is_adapter else whole)
    stored, weights = stored_tensors([str(path) for path in paths]), engine.parameters()
    for name in engine.shapes(only_trained=is_adapter):
        found = stored.get(disk_name(name) if is_adapter else name)
        is_same = found is not None and torch.equal(found.float(), weights[name].to("cpu", torch.float32))
        if not is_same and not name.startswith("value_head."):  # The value head is in the state files.
            raise ValueError(f"its {name} is no longer the model's")
    return [path.name for path in paths]
