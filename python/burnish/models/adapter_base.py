"""Makes sure that an adapter is saved with, and loaded over, the base weights that it was trained on."""

import dataclasses
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import torch

from burnish.errors import BurnishError
from burnish.logs.files import explain_write_errors
from burnish.models import modules, nested
from burnish.models.engine_model import EngineModel
from burnish.models.files import ModelFiles
from burnish.models.quantized_parameters import has_codes_of, is_of_bitsandbytes
from burnish.models.saving import SHARD_BYTES, Dtype, write_configs
from burnish.models.tensors import fingerprint, sample_of, sample_step
from burnish.ranks.collectives import Ranks, single_process

_OPERATION = "saving the adapter's base"


def ensure_base_saved(model: EngineModel, folder: Path) -> None:
    """Makes an adapter name files that hold its base weights, saving those in `folder` if necessary.

    A saved base is never moved or replaced, since adapters name it by its absolute path. If the model is
    sharded or pipelined, all ranks must call this.
    """
    lora, engine, mesh = model.lora, model.engine, model.load_options.mesh
    if lora is None or (mesh and not mesh.ranks.is_main_process and not engine.is_distributed):
        return
    ranks = mesh.ranks if mesh and engine.is_distributed else single_process()
    shapes, trained = engine.shapes(), engine.shapes(only_trained=True)
    samples = {
        name: (step := sample_step(shapes[name]), engine.sample(name, step))
        for name in sorted(model.base_names())
        if name not in trained
    }
    name = lora.base_model_name_or_path or ""
    options = {key: value for key, value in model.source.files.options.items() if key != "force_download"}
    files = ModelFiles(name, options | {"local_files_only": True, "revision": lora.revision})
    # Each output folder gets its own copy of the base, so that deleting one does not break another.
    is_copy = lora.has_own_base and Path(name) != _local_path(model.source.files)

    def look() -> tuple[str, bool]:
        if name and not is_copy and _has_same_weights(model, files, samples):
            return name, True
        places = (folder.resolve() / f"base_model{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
        place = next(
            path
            for path in places
            if not path.exists() or _has_same_weights(model, ModelFiles(str(path)), samples)
        )
        return str(place), place.exists()

    found, exists = ranks.run_on_main(_OPERATION, look)
    if not exists:
        _save_base(model, Path(found), ranks)
    if found != name:
        files = ModelFiles(found)
        lora = dataclasses.replace(lora, revision=None, base_model_init_kwargs=None, base_quantization=None)
    digest = ranks.run_on_main(_OPERATION, lambda: fingerprint(files.weights()))
    record = {"base_model_name_or_path": found, "base_model_fingerprint": digest}
    model.lora = dataclasses.replace(lora, base_model_name_or_path=found, auto_mapping=record)
    if found != name:
        update_peft_base_name(model)


@contextmanager
def with_base_saved(model: EngineModel, folder: Path) -> Iterator[None]:
    """Applies `ensure_base_saved` for the duration of one save."""
    lora = model.lora
    ensure_base_saved(model, folder)
    is_moved = lora and model.lora and model.lora.base_model_name_or_path != lora.base_model_name_or_path
    try:
        yield
    finally:
        model.lora = lora
        if is_moved:
            update_peft_base_name(model)


def update_peft_base_name(model: EngineModel) -> None:
    """Copies the base's name into the PEFT config, where PEFT's own `save_pretrained` reads it."""
    for settings in getattr(model._module, "peft_config", {}).values():
        settings.base_model_name_or_path = model.lora and model.lora.base_model_name_or_path


def _local_path(files: ModelFiles) -> Path | None:
    return Path(files.name).resolve() if files.is_local else None


def _has_same_weights(
    model: EngineModel, files: ModelFiles, samples: dict[str, tuple[int, torch.Tensor]]
) -> bool:
    """Whether the files hold the sampled weights, allowing for rounding to bfloat16 or float16."""
    try:
        stored = model.read_weights(files)
    except BurnishError:
        return False
    for name, (step, ours) in samples.items():
        parts = model.stored_parts(stored, name)
        if not parts or not _is_rounding_of(ours, sample_of(parts, step)):
            return False
    quantized = modules.quantized_parameters(model.source.module) if model.source.module is not None else {}
    for name, (owner, parameter) in quantized.items():
        if is_of_bitsandbytes(parameter) and not nested.is_kept(name):
            parts = model.stored_parts(stored, name)
            if not parts or not has_codes_of(parameter, owner.state_dict()["weight"], parts[0]):
                return False
    kept = nested.by_any_name(stored)
    return all(
        name in kept
        and _is_rounding_of(
            *(sample_of([each], sample_step(ours.shape)).cpu() for each in (ours, kept[name]))
        )
        for name, ours in nested.by_any_name(model.engine.kept_weights).items()
        if not (model.source.quantization and ours.dim() > 1)  # The engine has decoded some of these.
    )


def _is_rounding_of(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    theirs = theirs[: len(ours)]  # The vocabulary may have been resized.
    forms = (theirs, theirs.bfloat16(), theirs.half(), theirs.half().bfloat16())
    return any(torch.equal(form.float(), ours[: len(theirs)].float()) for form in forms)


def _save_base(model: EngineModel, place: Path, ranks: Ranks) -> None:
    """Saves the base model. Its `modules_to_save` are saved as trained, since the adapter replaces them."""
    dtype, write_module = cast(Dtype, model.source.dtype), model.gather_for_saving(merged=False, is_base=True)

    def stage() -> str:
        with explain_write_errors(place):
            place.parent.mkdir(parents=True, exist_ok=True)
            return tempfile.mkdtemp(dir=place.parent, prefix=".saving-")

    def finish() -> None:
        with explain_write_errors(place):
            if write_module:
                write_module(staged)
            else:
                write_configs(model, staged, dtype, merged=True)
            staged.rename(place)

    top = Path(ranks.run_on_main(_OPERATION, stage))
    staged = top / place.name  # Unlike the temporary folder, this has normal permissions.
    try:
        ranks.run_on_main(_OPERATION, staged.mkdir)
        if not write_module:
            model.engine.save(str(staged), dtype, SHARD_BYTES, merged=False)
        ranks.run_on_main(_OPERATION, finish)
    finally:
        if ranks.is_main_process:
            shutil.rmtree(top)
