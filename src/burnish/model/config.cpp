#include "burnish/model/config.h"

#include <algorithm>
#include <map>

#include "burnish/model/families.h"

namespace burnish {

int64_t read_size(const Json& json, const char* name, int64_t fallback) {
  constexpr int64_t max_size = 1 << 20;
  const int64_t size = key_or(json, name, fallback);
  require(size > 0 && size <= max_size, "The model's config needs a {} from 1 to {}.", name, max_size);
  return size;
}

float read_positive(const Json& json, const char* name, float fallback) {
  const auto value = key_or<std::optional<float>>(json, name, {});
  require(value.value_or(1) > 0, "The model's {} must be positive.", name);
  return value.value_or(fallback);
}

void require_flag(const Json& json, const char* name, bool implemented) {
  require(key_or(json, name, implemented) == implemented,
          "The model's config sets {} to {}, which Burnish does not implement.", name, !implemented);
}

void require_full_attention(const Json& json, int64_t max_positions) {
  const auto family = key_or<std::string>(json, "model_type", "");
  const auto types = key_or<std::vector<std::string>>(json, "layer_types", {});
  require(std::ranges::count(types, "full_attention") == std::ssize(types),
          "The model's config sets layer_types, which Burnish does not implement for {}.", family);
  const auto window = key_or<int64_t>(json, "sliding_window", 0);
  require(!types.empty() || window == 0 || window >= max_positions,
          "The model's config sets sliding_window, which transformers applies to {} only when it generates. "
          "Set it to null in the config or in model_init_kwargs.",
          family);
}

void require_supported(const ops::AttentionShape& heads) {
  require(heads.num_heads % heads.num_kv_heads == 0,
          "The model's num_attention_heads, {}, is not a multiple of its num_key_value_heads, {}.",
          heads.num_heads, heads.num_kv_heads);
  require(heads.head_dim % 2 == 0, "The model's head_dim is {}, and Burnish implements only even ones.",
          heads.head_dim);
}

int64_t read_sliding_window(const Json& json) {
  return json.contains("sliding_window") ? key_or<int64_t>(json, "sliding_window", 0) : 4096;
}

std::vector<bool> read_sliding_layers(const Json& json,
                                      const std::function<bool(int64_t layer)>& by_default) {
  const int64_t layers = read_size(json, "num_hidden_layers");
  const auto types = key_or<std::vector<std::string>>(json, "layer_types", {});
  require(types.empty() || std::ssize(types) == layers,
          "The model's config has {} layer_types for {} layers.", types.size(), layers);
  for (const std::string& type : types)
    require_one_of("One of the model's layer_types", type, {"full_attention", "sliding_attention"});
  std::vector<bool> slides(layers);
  for (int64_t layer = 0; layer < layers; ++layer)
    slides[layer] = types.empty() ? by_default(layer) : types[layer] == "sliding_attention";
  return slides;
}

void set_sliding_windows(ModelConfig& config, const std::vector<bool>& slides, int64_t window) {
  for (size_t layer = 0; layer < slides.size(); ++layer) {
    require(!slides[layer] || window > 0,
            "The model's layer_types has sliding_attention, which needs a sliding_window and, if the family "
            "has it, use_sliding_window.");
    std::get<AttentionSpec>(config.layers[layer].mixer).sliding_window = slides[layer] ? window : 0;
  }
}

void set_shared_window(ModelConfig& config, const Json& json, int64_t window) {
  require(key_or<std::vector<std::string>>(json, "layer_types", {}).empty(),
          "The model's config sets layer_types, which Burnish does not implement for {}.",
          key_or<std::string>(json, "model_type", ""));
  set_sliding_windows(config, std::vector<bool>(config.layers.size(), window > 0), window);
}

int64_t ModelConfig::long_rope_threshold() const {
  return ropes.empty() || ropes.front().long_frequencies.empty() ? 0 : ropes.front().original_positions;
}

int64_t ModelConfig::conv_taps() const {
  for (const LayerSpec& layer : layers) {
    if (const auto* delta_net = std::get_if<DeltaNetSpec>(&layer.mixer)) return delta_net->taps;
  }
  return 0;
}

ModelConfig parse_config(const Json& json) {
  const std::map<std::string, ModelConfig (*)(const Json&)> families{
      {"gemma3", gemma3_vision_config},
      {"gemma3_text", gemma3_config},
      {"gpt2", gpt2_config},
      {"granite", granite_config},
      {"granitemoehybrid", granite_hybrid_config},
      {"llama", llama_config},
      {"ministral", ministral_config},
      {"ministral3", ministral3_config},
      {"mistral", mistral_config},
      {"mistral3", mistral3_config},
      {"mixtral", mixtral_config},
      {"olmo2", olmo2_config},
      {"olmo3", olmo3_config},
      {"phi3", phi3_config},
      {"qwen2", qwen2_config},
      {"qwen3", qwen3_config},
      {"qwen3_5", qwen3_5_vision_config},
      {"qwen3_5_moe", qwen3_5_vision_config},
      {"qwen3_5_moe_text", qwen3_5_moe_config},
      {"qwen3_5_text", qwen3_5_config},
      {"qwen3_moe", qwen3_moe_config},
      {"smollm3", smollm3_config},
  };
  const auto type = key_or<std::string>(json, "model_type", "");
  std::vector<std::string_view> names;
  names.reserve(families.size());
  for (const auto& family : families) names.emplace_back(family.first);
  require_one_of("The model's model_type", type, names);
  require_flag(json, "is_causal", true);

  ModelConfig config = families.at(type)(json);
  if (config.vocabulary == 0) {  // A nested text model has read these from its own config.
    config.vocabulary = read_size(json, "vocab_size");
    read_key(json, "initializer_range", config.initializer_range);
    read_key(json, "pad_token_id", config.pad_token);
  }
  require(config.routing.experts == 0 || config.long_rope_threshold() == 0,
          "Burnish does not implement longrope for a model with experts.");
  // A loaded model keeps the padding index that it was built with, even if its config has changed since.
  if (json.contains("padding_idx"))
    config.padding_idx = key_or<std::optional<int64_t>>(json, "padding_idx", {});
  return config;
}

}  // namespace burnish
