"""Reads a model's generation config, and refuses the fields that our sampler would have to ignore."""

import json
from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

from burnish.errors import BurnishError
from burnish.models import modules, patches
from burnish.models.files import ModelFiles, read_json

FIELDS = tuple(name for name in vars(GenerationConfig()) if not name.startswith("_"))
_ACCEPTED = frozenset(
    {
        # Burnish's own options replace these, or the sampler applies them.
        *("max_length", "max_new_tokens", "do_sample", "temperature", "top_k", "top_p", "min_p"),
        *("repetition_penalty", "num_return_sequences", "pad_token_id", "bos_token_id", "eos_token_id"),
        # These apply only to beam search, contrastive search or encoder-decoder models.
        *("early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups", "penalty_alpha"),
        *("low_memory", "decoder_start_token_id"),
        # These change how tokens are computed or returned, but not their distribution.
        *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
        *("compile_config", "disable_compile", "continuous_batching_config", "transformers_version"),
        *("renormalize_logits", "remove_invalid_values", "return_dict_in_generate", "output_scores"),
        *("output_logits", "output_attentions", "output_hidden_states", "use_mtp", "speculation_type"),
        *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
        *("prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit"),
        *("assistant_lookbehind", "target_lookbehind"),
    }
)
# A field has no effect at these values. None, False and an empty list have no effect in any field.
_NEUTRAL = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
}


def read_generation_config(files: ModelFiles, config_values: Mapping[str, Any]) -> GenerationConfig:
    """Reads generation_config.json. As in transformers, config.json is used if that file is missing."""
    path = files.find("generation_config.json")
    values = read_json(path) if path else {**config_values, "_from_model_config": True}
    try:
        return GenerationConfig.from_dict(values)
    except (ValueError, TypeError) as error:
        raise BurnishError(f"The generation config of {files.name!r} is not valid: {error}") from error


def sampling_with(config: GenerationConfig, module: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the generation config, and returns the options with its `min_p` as a default, as in TRL."""
    refused = [
        name for name in FIELDS if name not in _ACCEPTED and _has_effect(name, getattr(config, name, None))
    ]
    if refused:
        raise BurnishError(
            f"The model's generation config sets {', '.join(refused)}, which Burnish's sampler does not "
            f"implement. To sample without that, set model.generation_config.{refused[0]} = None, or give "
            f"--model_init_kwargs '{json.dumps(dict.fromkeys(refused))}'."
        )
    if module is not None and (replaced := _replaced_generation_methods(module)):
        raise BurnishError(
            f"The model has its own {', '.join(replaced)}, which Burnish's sampler does not call: remove it."
        )
    takes_min_p = config.min_p and options.get("min_p") is None
    return {**options, "min_p": config.min_p} if takes_min_p else dict(options)


def _has_effect(name: str, value: Any) -> bool:
    return value is not False and value not in (None, [], (), {}, _NEUTRAL.get(name))


def _replaced_generation_methods(module: Any) -> list[str]:
    from transformers import GenerationMixin

    names = [name for name, value in vars(GenerationMixin).items() if callable(value)]
    owners = (module, modules.base_of(module))
    return [
        name
        for name in names
        if not all(patches.is_from_library(getattr(owner, name, None)) for owner in owners)
    ]
