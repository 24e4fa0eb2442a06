"""ctr.json, which records a saved click model's columns, and its run's options and data."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from burnish.configs.ctr import CTRConfig, TableConfig
from burnish.errors import BurnishError
from burnish.notices import notice
from burnish.runs.checkpoints import changes_between, check_same_run
from burnish.sparse.schema import Schema
from burnish.sparse.training_data import Fingerprint, TrainingData

VERSION = 2
FILE = "ctr.json"
# These options define the model's architecture, so saved weights are valid only under the same values.
ARCHITECTURE = ("model", "hidden_sizes", "cross_layers", "pooling", "sparse_optimizer")
# These determine the order of the data, in which a checkpoint's position is counted.
_ORDER = ("seed", "shuffle_rows")
_CAPACITY = ("pass_steps", "device_memory", "host_memory", "disk_path", "prefetch", "use_fused_kernels")
_UNRECORDED = (
    "output_dir",
    "allow_dataset_change",
    "overwrite_output_dir",
    "resume_from_checkpoint",
    "model_name_or_path",
)


@dataclass(frozen=True)
class ModelRecord:
    schema: Schema
    text_format: str | None
    options: dict[str, Any]
    fingerprint: Fingerprint | None = None  # This identifies the training data.

    @classmethod
    def of(cls, schema: Schema, text_format: str | None, config: CTRConfig) -> Self:
        options = {name: value for name, value in config.to_dict().items() if name not in _UNRECORDED}
        return cls(schema, text_format, options)

    @classmethod
    def read(cls, folder: Path) -> Self:
        file = folder / FILE
        try:
            values = json.loads(file.read_bytes())
            if (version := values["version"]) == 1:
                # Version 1 treated NULL as an ordinary key.
                values["schema"]["null_values"], values["fingerprint"] = [], None
            if version in (1, VERSION):
                fingerprint = values["fingerprint"] and Fingerprint(**values["fingerprint"])
                return cls(Schema(**values["schema"]), values["text_format"], values["options"], fingerprint)
        except OSError as error:
            raise BurnishError(
                f"{folder} is not a saved click model: {FILE} cannot be read ({error.strerror})."
            ) from None
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise BurnishError(f"{file} is damaged ({error!r}).") from None
        raise BurnishError(f"{file} has version {version}, and this Burnish reads versions up to {VERSION}.")

    def texts(self) -> dict[str, str]:
        return {FILE: json.dumps({"version": VERSION} | dataclasses.asdict(self), indent=2) + "\n"}

    def with_saved_architecture(self, config: CTRConfig, folder: Path) -> CTRConfig:
        """Returns the config with the saved model's architecture, and refuses one that asks for another."""
        defaults, saved = CTRConfig(), self.options
        fixed = (
            *ARCHITECTURE,
            "embedding_dim",
            "slot_widths",
            "numeric_columns",
            "list_columns",
            "column_names",
        )
        for name in fixed:
            asked = getattr(config, name)
            if name == "numeric_columns" and set(asked or ()) <= self.schema.numeric.keys():
                continue
            if asked not in (getattr(defaults, name), saved[name]):
                raise BurnishError(f"{name} is {asked!r}, but the model in {folder} has {saved[name]!r}.")
        if used := set(config.ignored_columns or ()) & set(self.schema.needed(labelled=True)):
            raise BurnishError(f"ignored_columns has {min(used)!r}, but the model in {folder} uses that.")
        kept = {
            name: getattr(config, name) or saved[name] for name in ("category_columns", "ignored_columns")
        }
        return dataclasses.replace(config, **{name: saved[name] for name in fixed}, **kept)

    def warn_about_table_options(self, config: CTRConfig) -> None:
        """Warns about table options that differ from the saved model's, since a new run uses its own."""
        names = (field.name for field in dataclasses.fields(TableConfig) if field.name not in _CAPACITY)
        if changes := changes_between(self.options, {name: getattr(config, name) for name in names}):
            notice(f"these options differ from the saved model's: {'; '.join(changes.values())}")

    def was_trained_on(self, data: TrainingData, dataset_name: str | None) -> bool:
        if self.fingerprint:
            return data.matches(self.fingerprint)
        # Version 1 has only the name of its data.
        name = self.options["dataset_name"]
        return not (name and dataset_name) or Path(name).name == Path(dataset_name).name

    def check_resuming(self, earlier: "ModelRecord", checkpoint: Path) -> None:
        """Raises an error that says what changed, if the checkpoint belongs to another run."""
        changes = changes_between(earlier.options, self.options)
        refused = [changes.pop(name) for name in (*ARCHITECTURE, *_ORDER) if name in changes]
        if repr(earlier.schema) != repr(self.schema):
            refused.append("its columns, their order or their widths were different")
        check_same_run(checkpoint, refused, changes)
