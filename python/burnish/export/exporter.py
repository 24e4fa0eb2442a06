"""An export from start to end. Its files reach output_dir only once they have passed the check."""

import contextlib
import dataclasses
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.configs import GRPOConfig
from burnish.configs.export import ExportConfig
from burnish.errors import BurnishError
from burnish.evaluation import Evaluation
from burnish.export.card import export_card
from burnish.export.checking import TrainedOutputs
from burnish.export.llama_cpp import LlamaCpp
from burnish.export.merging import copy_sentencepiece_model, write_merged
from burnish.export.modelfile import modelfile
from burnish.export.origin import Origin, trained_model
from burnish.logs.files import make_writable
from burnish.models import ModelSource
from burnish.models.provenance import Provenance, folder_fingerprint
from burnish.models.tokens import extra_stop_ids, load_processor, load_tokenizer, stop_token_ids, tokenizer_of
from burnish.notices import notice, printable
from burnish.runs import contents
from burnish.runs.archive import archive_files
from burnish.runs.folder import lock_folder
from burnish.runs.signals import defer_signals

_MODELFILE = "Modelfile"
_STOP_OPTIONS = ("stop_token", "stop_token_id", "stop_strings", "generation_kwargs")


@dataclass(frozen=True)
class Export:
    """`checks` has a sentence for each comparison with the trained model."""

    folder: Path
    dtype: str
    gguf: Path | None
    checks: list[str]

    def __str__(self) -> str:
        gguf = f", with {self.gguf.name} and a {_MODELFILE} for Ollama" if self.gguf else ""
        return printable("\n".join([*self.checks, f"Saved to {self.folder} in {self.dtype}{gguf}"]))


def export(
    model: str | os.PathLike[str], output_dir: str | os.PathLike[str], args: ExportConfig | None = None
) -> Export:
    """Writes a run's, a checkpoint's or an adapter's model as a whole one, and perhaps as GGUF too."""
    args = args or ExportConfig()
    args.validate()
    folder = Path(output_dir).expanduser()
    llama_cpp = LlamaCpp(args.gguf, args.llama_cpp_dir, checks=args.check) if args.gguf else None
    evaluation = Evaluation.read(args.eval_file) if args.eval_file else None
    source = ModelSource.of(trained_model(os.fspath(model)), {"dtype": "auto"}, args.trust_remote_code)
    if llama_cpp and source.is_classifier:
        raise BurnishError(f"gguf is for language models, but {source.name!r} is a sequence classifier.")
    origin = Origin.of(source.name)
    source = dataclasses.replace(source, dtype=_choose_dtype(args, source, origin))
    images = load_processor(source)
    processing_class = (images and images.processor) or load_tokenizer(source, args.trust_remote_code)
    tokenizer = tokenizer_of(processing_class)
    options = origin.stages[-1].options if origin.stages else {}
    template_options = options.get("chat_template_kwargs") or {}
    stop_strings = _adopt_stops(source, tokenizer, options)
    name, checks, gguf = folder.resolve().name, [], None

    _check_output_dir(folder, source, origin)
    with _staging(folder, overwrite=args.overwrite_output_dir) as staged:
        trained = None
        if args.check:
            _announce(f"Running {source.name} on a few prompts")
            trained = TrainedOutputs.of(source, tokenizer, template_options, args)
        _announce(f"Writing the weights in {source.dtype}")
        write_merged(source, processing_class, staged)
        with contextlib.suppress(BurnishError):  # The base may be gone, and most models need no such file.
            places = [source.adapter_files or source.files, source.files]
            copy_sentencepiece_model(places if origin.is_lost else [*places, origin.base], staged)
        if evaluation:
            _check_evaluated(evaluation, source, staged)
        if trained:
            _announce("Checking them")
            checks.append(trained.check(staged, args.trust_remote_code))
        if llama_cpp:
            _announce(f"Converting to GGUF of type {llama_cpp.type}")
            file = llama_cpp.convert(staged, source.dtype, name)
            (staged / _MODELFILE).write_text(
                modelfile(file.name, source, tokenizer, template_options, stop_strings), encoding="utf-8"
            )
            gguf = folder / file.name
            if trained:
                _announce("Checking that")
                checks.append(llama_cpp.check(file, trained, tokenizer))
    is_chat = bool(tokenizer.chat_template)
    export_card(
        name, source, origin, is_chat=is_chat, has_gguf=bool(gguf), evaluation=evaluation, checks=checks
    ).write(folder)
    return Export(folder, source.dtype, gguf, checks)


def _choose_dtype(args: ExportConfig, source: ModelSource, origin: Origin) -> str:
    if args.dtype != "auto":
        return args.dtype
    if (dtype := origin.dtype()) in ("float32", "bfloat16", "float16"):
        return str(dtype)
    notice(
        f"the dtype of {Path(origin.base_name()).name}, which training started from, is unknown, so the "
        f"export is in {source.dtype}"
    )
    return source.dtype


def _adopt_stops(source: ModelSource, tokenizer: Any, options: Mapping[str, Any]) -> list[str]:
    """Adds an RL run's stop tokens to the generation config, and returns its stop strings."""
    config = GRPOConfig(**{name: options[name] for name in _STOP_OPTIONS if name in options})
    if extra := extra_stop_ids(tokenizer, config):
        source.generation_config.eos_token_id = list(dict.fromkeys(stop_token_ids(tokenizer, source) + extra))
    strings: list[str] = config.engine_options().get("stop_strings") or []
    if strings:
        notice(f"the run stopped at {strings}, so give those to any server that does not read a Modelfile")
    return strings


def _check_evaluated(evaluation: Evaluation, source: ModelSource, staged: Path) -> None:
    """The scores must be those of the trained model, or of an earlier export with the same weights."""
    if fingerprint := evaluation.model_fingerprint:
        is_same = fingerprint in (Provenance.of(source).fingerprint, folder_fingerprint(staged))
    else:
        is_same = Path(evaluation.model).resolve() == Path(source.name).resolve()
    if not is_same:
        raise BurnishError(
            f"eval_file has the scores of {evaluation.model} as it was then, which is not the model in "
            f"{source.name}. Run `burnish eval` on this one."
        )


def _check_output_dir(folder: Path, source: ModelSource, origin: Origin) -> None:
    inputs = [
        Path(files.name).resolve()
        for files in (source.adapter_files, source.files, origin.base)
        if files and files.is_local
    ]
    if folder.resolve() in inputs or contents.holds_run(folder) or (folder / contents.MANIFEST).exists():
        raise BurnishError(
            f"{folder} holds a run or a model that this one is made from: choose another output_dir."
        )


@contextlib.contextmanager
def _staging(folder: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder, whose files move into `folder` if the block succeeds."""
    with (
        _created(folder),
        lock_folder(folder),
        tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as name,
    ):
        earlier = {
            *contents.model_files_in(folder),
            *contents.card_in(folder),
            *contents.matching(folder, (_MODELFILE, "model-*.gguf")),
        }
        if earlier and not overwrite:
            raise BurnishError(
                f"{folder} already holds a model: choose another output_dir, or set overwrite_output_dir "
                "to move that model to previous-runs."
            )
        staged = Path(name)
        try:
            yield staged
            files = [path.relative_to(staged) for path in staged.rglob("*") if path.is_file()]
            with defer_signals(folder):
                if earlier := earlier | {folder / file for file in files if (folder / file).exists()}:
                    archive_files(folder, sorted(earlier), "the earlier model")
                for file in files:
                    (folder / file).parent.mkdir(exist_ok=True)
                    (staged / file).rename(folder / file)
        except OSError as error:
            raise BurnishError(
                f"The model cannot be saved in {folder} ({error}): choose another folder."
            ) from error


@contextlib.contextmanager
def _created(folder: Path) -> Iterator[None]:
    """A new folder is removed again if nothing was put in it."""
    is_new = not folder.exists()
    make_writable(folder)
    try:
        yield
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _announce(work: str) -> None:
    print(printable(work), file=sys.stderr, flush=True)
