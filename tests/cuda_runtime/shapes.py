"""Model folders in the shapes of real models. Their weights are sparse files, which take no disk space."""

import json
import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

WORDS = [f"w{index}" for index in range(3, 64)]
_FILES = 13


@dataclass(frozen=True)
class Shape:
    """The fields have their names from config.json."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    tie_word_embeddings: bool
    num_experts: int = 0
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0

    def tensors(self, *, classifier: bool = False) -> dict[str, list[int]]:
        hidden, inner = self.hidden_size, self.moe_intermediate_size or self.intermediate_size
        queries, keys = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        layer = {"input_layernorm.weight": [hidden], "post_attention_layernorm.weight": [hidden]}
        for name, width in {"q": queries, "k": keys, "v": keys}.items():
            layer[f"self_attn.{name}_proj.weight"] = [width, hidden]
            if self.model_type == "qwen2":
                layer[f"self_attn.{name}_proj.bias"] = [width]
            if self.model_type.startswith("qwen3") and name != "v":
                layer[f"self_attn.{name}_norm.weight"] = [self.head_dim]
        layer["self_attn.o_proj.weight"] = [hidden, queries]
        if self.num_experts:
            layer["mlp.gate.weight"] = [self.num_experts, hidden]
        for mlp in [f"mlp.experts.{expert}" for expert in range(self.num_experts)] or ["mlp"]:
            layer |= {f"{mlp}.{name}_proj.weight": [inner, hidden] for name in ("gate", "up")}
            layer[f"{mlp}.down_proj.weight"] = [hidden, inner]
        tensors = {"model.embed_tokens.weight": [self.vocab_size, hidden], "model.norm.weight": [hidden]}
        for index in range(self.num_hidden_layers):
            tensors |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
        if classifier:
            return tensors | {"score.weight": [1, hidden]}
        return tensors | ({} if self.tie_word_embeddings else {"lm_head.weight": [self.vocab_size, hidden]})

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.tensors().values()))


SHAPES = {
    "Qwen2.5-0.5B": Shape("qwen2", 151936, 896, 4864, 24, 14, 2, 64, True),
    "Qwen3-0.6B": Shape("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, True),
    "Llama-3.2-1B": Shape("llama", 128256, 2048, 8192, 16, 32, 8, 64, True),
    "Qwen2.5-1.5B": Shape("qwen2", 151936, 1536, 8960, 28, 12, 2, 128, True),
    "Mistral-7B": Shape("mistral", 32000, 4096, 14336, 32, 32, 8, 128, False),
    "Qwen2.5-7B": Shape("qwen2", 152064, 3584, 18944, 28, 28, 4, 128, False),
    "Llama-3.1-8B": Shape("llama", 128256, 4096, 14336, 32, 32, 8, 128, False),
    "Qwen3-30B-A3B": Shape("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 128, False, 128, 8, 768),
}


def write_model(folder: Path, shape: Shape, *, float32: bool = False, classifier: bool = False) -> str:
    """If the weights have the dtype that the engine holds them in, it loads them without reading them."""
    folder.mkdir()
    config: dict[str, Any] = {
        key: value
        for key, value in vars(shape).items()
        if shape.num_experts or not re.search("expert|moe", key)
    } | {"max_position_embeddings": 131072}
    config |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if classifier:
        config |= {"architectures": ["ForSequenceClassification"], "num_labels": 1}
    (folder / "config.json").write_text(json.dumps(config))

    tensors = list(shape.tensors(classifier=classifier).items())
    # One file may be too large to map, on a host with less memory than the model has weights.
    files = {f"model-{index}.safetensors": dict(tensors[index::_FILES]) for index in range(_FILES)}
    for name, its_tensors in files.items():
        _write_sparse_file(folder / name, its_tensors, float32=float32)
    weight_map = {tensor: name for name, its_tensors in files.items() for tensor in its_tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return str(folder)


def _write_sparse_file(path: Path, tensors: dict[str, list[int]], *, float32: bool) -> None:
    header, end = {}, 0
    for name, sizes in tensors.items():
        start, end = end, end + math.prod(sizes) * (4 if float32 else 2)
        header[name] = {"dtype": "F32" if float32 else "BF16", "shape": sizes, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)


def tokenizer() -> Any:
    """Each of `WORDS` is one token."""
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    vocabulary = {word: index for index, word in enumerate([*special.values(), *WORDS])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, **special)
