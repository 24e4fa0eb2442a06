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
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 80,
}
# Only the general path runs these: experts, a convolution, capped and scaled logits, and LongRoPE.
OTHER_FAMILIES = {
    "mixtral": {**_DECODER, "num_local_experts": 4, "router_aux_loss_coef": 0.5},
    "lfm2": {**_DECODER, "layer_types": ["conv", "full_attention"]},
    "gemma2": {**_DECODER, "head_dim": 8, "sliding_window": 6, "final_logit_softcapping": 2.0},
    "granite": {**_DECODER, "logits_scaling": 3.0, "attention_multiplier": 0.2},
    "phi": {**_DECODER},
    "phi3": {**_DECODER, "original_max_position_embeddings": 80, "rope_parameters": _LONG_ROPE},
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
        family, **copy.deepcopy((FAMILIES | OTHER_FAMILIES)[family]) | token_ids | overrides
    )


def randomise(module, seed=0):
    """Gives every parameter, norms and biases too, random values large enough to expose a bug."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            is_scale = parameter.dim() == 1 and name.endswith("weight")
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.2 + is_scale)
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
