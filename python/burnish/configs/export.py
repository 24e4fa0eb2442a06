"""The options of `burnish export`."""

# ruff: noqa: RUF009 - the calls in defaults make dataclass fields.

from dataclasses import dataclass
from typing import Literal

from burnish.configs.base import Options
from burnish.configs.declare import option


@dataclass(kw_only=True)
class ExportConfig(Options):
    """What an export writes, and how it is checked."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option(
        "auto", "The dtype of the weights. auto: that of the model which training started from."
    )
    gguf: str | None = option(
        None, "Also write a GGUF file of this type, such as f16, q8_0 or q4_k_m, and a Modelfile for Ollama."
    )
    llama_cpp_dir: str | None = option(
        None, "llama.cpp's conda environment or built checkout. Unset: its programs are found on PATH."
    )
    eval_file: str | None = option(
        None, "An output_file of `burnish eval`, whose table goes in the model card."
    )
    overwrite_output_dir: bool = option(
        False, "Move a model that output_dir holds to its previous-runs folder."
    )
    check: bool = option(True, "Load the result, and compare its outputs with the trained model's.")
    check_prompts: list[str] | None = option(
        None, "The prompts of that check. Unset: three general questions."
    )
    use_cpu: bool = option(False, "Run the trained model on the CPU even where there is a GPU.")
    bf16: bool | None = option(None, "The check computes in bfloat16. Unset: where the hardware has it.")
    trust_remote_code: bool = option(False, "Allow a model's own code to run.")

    def _problems(self) -> list[str]:
        is_blank = self.check_prompts is not None and not (self.check_prompts and all(self.check_prompts))
        return ["check_prompts needs one or more prompts, none of them empty."] if is_blank else []
