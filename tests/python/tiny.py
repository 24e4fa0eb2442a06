"""Tiny random models of every family, and a tokenizer for them. Nothing is downloaded."""

import copy
import functools

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

VOCABULARY = 320
PAD, START, END = "<|pad|>", "<|start|>", "<|end|>"
CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}<|start|>tool\n{{ tool | tojson }}<|end|>\n{% endfor %}"
    "{% for message in messages %}<|start|>{{ message.role }}\n"
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content }}<|end|>{% endgeneration %}"
    "{% else %}{{ message.content }}<|end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SENTENCES = [
    "The sky is blue.",
    "The sun is in the sky and the grass is green.",
    "What is two and two? It is four.",
    "Where is the cat? The cat is on the mat.",
    "Name a colour of the sea.",
    "The user asks and the assistant answers.",
    "Rain falls on the hills in the morning.",
    "A system of small words is enough here.",
]

_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# Between them: scaled RoPE, biases, a head size of its own, a sliding window, and tied and untied heads.
FAMILIES = {
    "llama": {**_DECODER, "tie_word_embeddings": False, "rope_parameters": _LLAMA3_ROPE},
    "qwen2": {**_DECODER, "tie_word_embeddings": True},
    "qwen3": {**_DECODER, "tie_word_embeddings": True, "head_dim": 16},
    "mistral": {**_DECODER, "tie_word_embeddings": False, "sliding_window": 6},
    "gpt2": {
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 512,
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "attn_pdrop": 0.0,
    },
}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1000.0,
    "short_factor": [1.0, 1.2, 1.5],
    "long_factor": [2.0, 3.0, 4.0],
    "original_max_position_embeddings": 80,
}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 16.0, "original_max_position_embeddings": 32}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
_LAYER_ROPES = {"full_attention": _YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 20.0}}
_MULTIPLIERS = {
    "logits_scaling": 3.0,
    "attention_multiplier": 0.2,
    "embedding_multiplier": 2.5,
    "residual_multiplier": 0.7,
}
_EXPERTS = {
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 20,
    "router_aux_loss_coef": 0.5,
}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    # Random heads sometimes give an output near zero, whose norm magnifies float32's rounding in any library.
    "rms_norm_eps": 1e-3,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
}
# The other native families, each with all that sets it apart from Llama. Fewer tests run for these.
VARIANTS = {
    "gemma3_text": {
        **_DECODER,
        **_MIXED,
        "head_dim": 12,
        "query_pre_attn_scalar": 20,
        "final_logit_softcapping": 4.0,
        "rope_parameters": _LAYER_ROPES,
    },
    "phi3": {
        **_DECODER,
        "original_max_position_embeddings": 80,
        "rope_parameters": {**_LONG_ROPE, "partial_rotary_factor": 0.75},
    },
    "granite": {**_DECODER, **_MULTIPLIERS},
    "granitemoehybrid": {
        **_DECODER,
        **_MULTIPLIERS,
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "mamba_n_heads": 4,
        "shared_intermediate_size": 40,
        "position_embedding_type": "rope",
        "tie_word_embeddings": True,
    },
    "smollm3": {**_DECODER, "no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 6},
    "olmo2": {**_DECODER},
    "olmo3": {**_DECODER, **_MIXED, "rope_parameters": _LAYER_ROPES},
    "ministral": {**_DECODER, **_MIXED, "head_dim": 8},
    "ministral3": {
        **_DECODER,
        "head_dim": 8,
        "rope_parameters": {
            **_YARN,
            "factor": 64.0,
            "original_max_position_embeddings": 8,
            "llama_4_scaling_beta": 0.3,
        },
    },
    "mixtral": {**_DECODER, "num_local_experts": 4, "router_aux_loss_coef": 0.5},
    "qwen3_moe": {**_DECODER, **_EXPERTS},
    "qwen3_5_text": {**_DECODER, **_HYBRID, "tie_word_embeddings": True},
    "qwen3_5_moe_text": {**_DECODER, **_HYBRID, **_EXPERTS, "shared_expert_intermediate_size": 24},
}
# Only the general path runs these: experts, a convolution, capped attention and a head with a bias.
OTHER_FAMILIES = {
    "olmoe": {**_DECODER, "num_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5},
    "lfm2": {**_DECODER, "layer_types": ["conv", "full_attention"]},
    "gemma2": {**_DECODER, "head_dim": 8, "sliding_window": 6, "final_logit_softcapping": 2.0},
    "phi": {**_DECODER},
}


@functools.cache
def _vocabulary_json():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=[PAD, START, END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(SENTENCES, trainer)
    return core.to_str()


def tokenizer():
    """A fresh byte-level tokenizer, whose chat template marks the assistant's turns."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_vocabulary_json()),
        pad_token=PAD,
        eos_token=END,
        unk_token=PAD,
        extra_special_tokens=[START],
        chat_template=CHAT_TEMPLATE,
    )


def config(family="llama", **overrides):
    token_ids = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return AutoConfig.for_model(
        family, **copy.deepcopy((FAMILIES | VARIANTS | OTHER_FAMILIES)[family]) | token_ids | overrides
    )


def layer_lists(family, layers):
    """The config values that have an item for each layer, repeated for a deeper model."""
    values = VARIANTS.get(family, {})
    return {key: (value * layers)[:layers] for key, value in values.items() if isinstance(value, list)}


def randomise(module, seed=0):
    """Gives every parameter, norms and biases too, random values large enough to expose a bug."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            is_scale = parameter.dim() == 1 and name.endswith("weight")
            adds_one = type(module).__name__.startswith(("Gemma3", "Qwen3_5")) and "linear_attn" not in name
            is_scale &= not adds_one
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.2 + is_scale)
            if name.endswith(
                "linear_attn.dt_bias"
            ):  # Some heads forget fast, and some remember across chunks.
                parameter -= torch.linspace(0, 6, len(parameter))
    return module


def model(family="llama", seed=0, **overrides):
    """A float32 language model. `overrides` are config values."""
    return randomise(AutoModelForCausalLM.from_config(config(family, **overrides)), seed).eval()


def classifier(family="llama", seed=0, num_labels=1, **overrides):
    settings = config(family, num_labels=num_labels, **overrides)
    return randomise(AutoModelForSequenceClassification.from_config(settings), seed).eval()


def save(module, folder, **options):
    """Writes the model with the tokenizer, and returns the folder as a string."""
    module.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def logits(module, tokens):
    """[tokens, vocabulary] of a language model, or [labels] of a classifier."""
    return module(input_ids=torch.tensor([tokens], device=module.device)).logits[0].float().cpu()


def greedy(module, prompt, length):
    """The greedy continuation, ignoring stop tokens."""
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(logits(module, tokens)[-1].argmax().item())
    return tokens[len(prompt) :]
