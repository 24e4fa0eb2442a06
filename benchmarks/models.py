"""The models that the workloads run, and their FLOP counts."""

from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks import texts
from benchmarks.job import Job

_FIELDS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
)
SHAPES = {
    "qwen2.5-0.5b": ("qwen2", 151936, 896, 4864, 24, 14, 2),
    "qwen2.5-1.5b": ("qwen2", 151936, 1536, 8960, 28, 12, 2),
    "qwen2.5-7b": ("qwen2", 152064, 3584, 18944, 28, 28, 4),
    "gemma3-270m": ("gemma3_text", 262144, 640, 2048, 18, 4, 1),
    # Qwen3-30B-A3B at a quarter of its width, with 6 of its layers.
    "qwen3-moe-240m": ("qwen3_moe", 8192, 512, 1536, 6, 8, 1),
    # Qwen3.5-0.8B at half its width, with 12 of its layers.
    "qwen3.5-100m": ("qwen3_5_text", 62080, 512, 1792, 12, 4, 1),
    "small": ("llama", 1024, 128, 384, 4, 2, 1),
    "toy": ("llama", 256, 64, 96, 2, 2, 1),
}
_OTHER_VALUES: dict[str, dict[str, Any]] = {
    "gemma3-270m": {"head_dim": 256, "sliding_window": 512},
    "qwen3-moe-240m": {"head_dim": 128, "moe_intermediate_size": 192, "norm_topk_prob": True},
    "qwen3.5-100m": {"head_dim": 256, "linear_num_key_heads": 8, "linear_num_value_heads": 8},
}
_PAD, _START, _END = _SPECIAL = ("<pad>", "<start>", "<end>")
_CHAT_TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }} {{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant {% endif %}"
)


def compute_dtype(job: Job) -> torch.dtype:
    return torch.bfloat16 if job.bf16 else torch.float32


def read_config(job: Job) -> Any:
    if job.size.model not in SHAPES:
        return transformers.AutoConfig.from_pretrained(job.size.model)
    values: dict[str, Any] = dict(zip(_FIELDS, SHAPES[job.size.model], strict=True))
    values |= zip(("pad_token_id", "bos_token_id", "eos_token_id"), range(len(_SPECIAL)), strict=True)
    values |= _OTHER_VALUES.get(job.size.model, {})
    return transformers.AutoConfig.for_model(
        **values,
        tie_word_embeddings=job.size.model != "qwen2.5-7b",
        max_position_embeddings=32768,
    )


def locate(job: Job) -> tuple[str, Any]:
    """The name to load the model by, and its tokenizer. The first job to ask writes a random model."""
    if job.size.model not in SHAPES:
        return job.size.model, transformers.AutoTokenizer.from_pretrained(job.size.model)
    folder, config = job.scratch / job.size.model, read_config(job)
    tokenizer = _word_tokenizer(config.vocab_size)
    # The tokenizer is written last, so a job that failed while writing does not fail the later ones.
    if not (folder / "tokenizer.json").exists():
        torch.manual_seed(0)
        with torch.device(job.device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=compute_dtype(job))
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return str(folder), tokenizer


def layer_shapes(config: Any) -> list[tuple[int, int]]:
    """The [out, in] of a layer's weights: QKV, attention's output, gate with up, and down."""
    width, inner = config.hidden_size, config.intermediate_size
    head_dim = getattr(config, "head_dim", None) or width // config.num_attention_heads
    queries, keys = head_dim * config.num_attention_heads, head_dim * config.num_key_value_heads
    return [(queries + 2 * keys, width), (width, queries), (2 * inner, width), (width, inner)]


def active_weights(config: Any) -> int:
    """The elements of the layers' matrices that one token is multiplied by."""
    with torch.device("meta"):
        layers = transformers.AutoModel.from_config(config).layers
    share = config.num_experts_per_tok / config.num_experts if hasattr(config, "num_experts") else 1
    matrices = ((name, value) for name, value in layers.named_parameters() if value.dim() > 1)
    return round(sum(value.numel() * (share if ".experts." in name else 1) for name, value in matrices))


def needed_flops(job: Job, passes: int, tokens: tuple[float, float] | None = None) -> float:
    """The FLOPs of the weight GEMMs that a step needs at least, which are the same for every side.

    A prompt counts once and skips the head. `passes` counts 1 for a forward pass and 2 for a backward pass,
    or 1 if the weights are frozen. `tokens` are the prompts' and the completions', if the size does not
    fix them.
    """
    config, size = read_config(job), job.size
    body = active_weights(config)
    head = config.hidden_size * config.vocab_size
    prompt_tokens, new_tokens = tokens or (
        sum(min(length, size.max_length or length) for length in size.lengths),
        len(size.lengths) * size.samples * size.new_tokens,
    )
    return float(2 * passes * (body * (prompt_tokens + new_tokens) + head * (new_tokens or prompt_tokens)))


def _word_tokenizer(vocabulary: int) -> Any:
    known = [*_SPECIAL, "user", "assistant", *texts.words()]
    words = known + [f"word{index}" for index in range(len(known), vocabulary)]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token=_PAD))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token=_PAD, bos_token=_START, eos_token=_END, chat_template=_CHAT_TEMPLATE
    )
