"""Runs llama.cpp's converter and quantiser, and compares its answers with the trained model's."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

from burnish.data.workers import die_with
from burnish.errors import BurnishError
from burnish.export.checking import ANSWER_TOKENS, TrainedOutputs
from burnish.export.modelfile import without_added_bos
from burnish.notices import notice

# conda-forge's later builds have no converter.
CONDA_PACKAGE = "llama.cpp=8646"
_CONVERTER, _QUANTIZER = "convert_hf_to_gguf.py", "llama-quantize"
_GENERATOR, _TOKENIZER = "llama-completion", "llama-tokenize"
_UNQUANTIZED = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_LINES_SHOWN = 8


class LlamaCpp:
    """Makes GGUF files of one type. Construction checks that everything needed is installed."""

    def __init__(self, gguf_type: str, folder: str | None, *, checks: bool) -> None:
        self.type = gguf_type.upper()
        self.is_quantized = self.type not in _UNQUANTIZED.values()
        names = [_CONVERTER, *([_QUANTIZER] * self.is_quantized), *([_GENERATOR, _TOKENIZER] * checks)]
        places = [Path(folder, part).expanduser() for part in ("", "bin", "build/bin")] if folder else None
        path = places and os.pathsep.join(map(str, places))
        self._programs = {name: shutil.which(name, os.F_OK, path or None) or "" for name in names}
        problems = []
        if missing := [name for name in names if not self._programs[name]]:
            problems.append(
                f"GGUF needs llama.cpp's {', '.join(missing)}, which {folder or 'PATH'} lacks. "
                f"Run `micromamba create -p ~/llama.cpp -c conda-forge {CONDA_PACKAGE}`, or build a "
                "checkout of llama.cpp, and give that folder as llama_cpp_dir."
            )
        if packages := [name for name in ("gguf", "sentencepiece") if not importlib.util.find_spec(name)]:
            problems.append(
                f"llama.cpp's converter needs more packages: run `pip install {' '.join(packages)}`."
            )
        if problems:
            raise BurnishError(" ".join(problems))
        if self.is_quantized and self.type not in (known := self._types()):
            raise BurnishError(f"gguf is {gguf_type!r}, but must be one of: {', '.join(known).lower()}.")

    def convert(self, folder: Path, dtype: str, name: str) -> Path:
        """Writes the GGUF file beside the model in `folder`, whose weights are in `dtype`."""
        kind = _UNQUANTIZED[dtype] if self.is_quantized else self.type
        converted, result = (folder / f"model-{each}.gguf" for each in (kind, self.type))
        self._run(
            _CONVERTER, folder, "--outfile", converted, "--outtype", kind.lower(), f"--model-name={name}"
        )
        if self.is_quantized:
            self._run(_QUANTIZER, converted, result, self.type)
            converted.unlink()
        return result

    def answer(self, file: Path, prompt: str, tokens: int) -> str:
        """Returns the greedy continuation of a prompt that the chat template has rendered."""
        greedy = (
            "--temp",
            0,
            "--repeat-penalty",
            1,
            "--n-predict",
            tokens,
            "--ctx-size",
            len(prompt.encode()) + tokens + 8,
        )
        plain = ("--no-conversation", "--no-display-prompt", "--no-escape", "--no-warmup", "--simple-io")
        output = self._run(_GENERATOR, "--model", file, "--prompt", prompt, *greedy, *plain)
        return output.removesuffix("\n\n").removesuffix(" [end of text]\n")

    def check(self, file: Path, trained: TrainedOutputs, tokenizer: Any) -> str:
        """Raises if llama.cpp cannot run the file. Returns a sentence that says how far it agrees."""
        same_prompts = same_answers = 0
        for text, ids, answer in zip(trained.texts, trained.prompts, trained.answers, strict=True):
            prompt = without_added_bos(tokenizer, _decode(tokenizer, ids, skip_special_tokens=False))
            found = self._run(
                _TOKENIZER, "--model", file, "--prompt", prompt, "--ids", "--no-escape", "--log-disable"
            )
            same_prompts += json.loads(found) == ids
            ours = _decode(tokenizer, [token for token in answer if token not in trained.stop_token_ids])
            theirs = self.answer(file, prompt, ANSWER_TOKENS)
            # A SentencePiece tokenizer drops the space before an answer's first word.
            if theirs.lstrip(" ") == ours.lstrip(" "):
                same_answers += 1
            else:
                notice(
                    f"for {text!r}, the trained model answers {ours!r}, and {file.name} answers {theirs!r}"
                )
        total = len(trained.prompts)
        return (
            f"In llama.cpp, {file.name} gives the trained model's tokens for {same_prompts} of {total} "
            f"prompts, and its greedy answer for {same_answers}."
        )

    def _types(self) -> list[str]:
        usage = self._run(_QUANTIZER, "--help", must_succeed=False)
        if not (types := re.findall(r"^ *\d+ +or +(\w+)", usage, re.MULTILINE)):
            raise BurnishError(f"{self._programs[_QUANTIZER]} lists no types. Install llama.cpp again.")
        return types

    def _run(self, name: str, *arguments: object, must_succeed: bool = True) -> str:
        # The converter runs here, where torch and transformers are installed.
        words = [*([sys.executable] * (name == _CONVERTER)), self._programs[name], *map(str, arguments)]
        try:
            done = subprocess.run(
                words,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                check=False,
                preexec_fn=partial(die_with, os.getpid()),
            )
        except OSError as error:
            raise BurnishError(f"{self._programs[name]} cannot be run ({error.strerror}).") from error
        if done.returncode and must_succeed:
            lines = done.stderr.decode(errors="replace").strip().splitlines()[-_LINES_SHOWN:]
            raise BurnishError(
                "\n  ".join(
                    [f"llama.cpp's {name} failed, so nothing was written. Its last lines were:", *lines]
                )
            )
        return done.stdout.decode(errors="replace")


def _decode(tokenizer: Any, ids: list[int], *, skip_special_tokens: bool = True) -> str:
    return str(
        tokenizer.decode(ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)
    )
