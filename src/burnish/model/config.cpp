#include "burnish/model/config.h"

#include <algorithm>

#include "burnish/model/rope.h"

namespace burnish {
namespace {

// Far above any real model, and low enough that products of sizes cannot overflow.
constexpr int64_t largest_size = 1 << 20;

int64_t size_key(const Json& json, const char* name, int64_t fallback = 0) {
  const int64_t size = key_or(json, name, fallback);
  require(size > 0 && size <= largest_size, "The model's config needs a {} from 1 to {}.", name,
          largest_size);
  return size;
}

void require_switch(const Json& json, const char* name, bool implemented) {
  require(key_or(json, name, implemented) == implemented,
          "The model's config sets {} to {}, which Burnish does not implement.", name, !implemented);
}

/// Only Qwen has layers of several types. transformers reads these keys in other families too: it loads a
/// Mistral with layer_types as another model, and its cache takes a window from any config.
void require_uniform_layers(const Json& json, const std::string& type) {
  const auto types = key_or<std::vector<std::string>>(json, "layer_types", {});
  const bool is_full = std::ranges::count(types, "full_attention") == std::ssize(types);
  require(type == "mistral" ? types.empty() : is_full,
          "The model's config sets layer_types, which Burnish does not implement for {}.", type);
  const auto window = key_or<int64_t>(json, "sliding_window", 0);
  const auto positions = key_or<int64_t>(json, type == "gpt2" ? "n_positions" : "max_position_embeddings", 0);
  require(type == "mistral" || !types.empty() || window == 0 || window >= positions,
          "The model's config sets sliding_window, which transformers applies to {} only when it generates. "
          "Set it to null in the config or in model_init_kwargs.",
          type);
}

ModelConfig parse_gpt2(const Json& json) {
  require_one_of("The model's activation_function",
                 key_or<std::string>(json, "activation_function", "gelu_new"),
                 {"gelu_new", "gelu_pytorch_tanh"});
  require_switch(json, "scale_attn_weights", true);
  require_switch(json, "scale_attn_by_inverse_layer_idx", false);
  require_switch(json, "add_cross_attention", false);
  const int64_t hidden = size_key(json, "n_embd");
  const int64_t heads = size_key(json, "n_head");
  const int64_t layers = size_key(json, "n_layer");
  require(hidden % heads == 0, "The model's n_embd, {}, is not a multiple of its n_head, {}.", hidden, heads);
  return {.names = gpt2_names(),
          .hidden = hidden,
          .intermediate = size_key(json, "n_inner", 4 * hidden),
          .layers = layers,
          .heads = {.queries = heads, .keys = heads, .width = hidden / heads},
          .windows = std::vector<int64_t>(layers, 0),
          .learned_positions = size_key(json, "n_positions"),
          .activation = ops::Activation::gelu_tanh,
          .norm_epsilon = key_or(json, "layer_norm_epsilon", 1e-5F),
          .layer_norm = true,
          .qkv_bias = true,
          .attention_output_bias = true,
          .mlp_bias = true,
          .tied = key_or(json, "tie_word_embeddings", true)};
}

int64_t sliding_window(const Json& json) {
  return json.contains("sliding_window") ? key_or<int64_t>(json, "sliding_window", 0) : 4096;
}

std::vector<int64_t> qwen_windows(const Json& json, int64_t layers) {
  const int64_t window = key_or(json, "use_sliding_window", false) ? sliding_window(json) : 0;
  const auto types = key_or<std::vector<std::string>>(json, "layer_types", {});
  require(types.empty() || std::ssize(types) == layers,
          "The model's config has {} layer_types for {} layers.", types.size(), layers);
  for (const std::string& type : types) {
    require_one_of("One of the model's layer_types", type, {"full_attention", "sliding_attention"});
    require(type == "full_attention" || window > 0,
            "The model's layer_types has sliding_attention, which needs use_sliding_window and a "
            "sliding_window.");
  }
  const auto first_sliding = key_or<int64_t>(json, "max_window_layers", 28);
  std::vector<int64_t> windows(layers);
  for (int64_t layer = 0; layer < layers; ++layer) {
    const bool slides = types.empty() ? layer >= first_sliding : types[layer] == "sliding_attention";
    windows[layer] = slides ? window : 0;
  }
  return windows;
}

ModelConfig parse_llama_like(const Json& json, const std::string& type) {
  require_one_of("The model's hidden_act", key_or<std::string>(json, "hidden_act", "silu"),
                 {"silu", "swish"});
  ModelConfig config{.names = llama_names(),
                     .hidden = size_key(json, "hidden_size"),
                     .intermediate = size_key(json, "intermediate_size"),
                     .layers = size_key(json, "num_hidden_layers"),
                     .norm_epsilon = key_or(json, "rms_norm_eps", 1e-6F),
                     .query_key_norm = type == "qwen3",
                     .tied = key_or(json, "tie_word_embeddings", false)};
  const int64_t queries = size_key(json, "num_attention_heads");
  config.heads = {.queries = queries,
                  .keys = size_key(json, "num_key_value_heads", queries),
                  .width = size_key(json, "head_dim", type == "qwen3" ? 128 : config.hidden / queries)};
  config.frequencies = rope_frequencies(json, config.heads.width);
  config.windows = type.starts_with("qwen")
                       ? qwen_windows(json, config.layers)
                       : std::vector<int64_t>(config.layers, type == "mistral" ? sliding_window(json) : 0);
  config.attention_output_bias =
      (type == "llama" || type == "qwen3") && key_or(json, "attention_bias", false);
  config.qkv_bias = type == "qwen2" || config.attention_output_bias;
  config.mlp_bias = type == "llama" && key_or(json, "mlp_bias", false);
  if (!json.contains("padding_idx")) read_key(json, "pad_token_id", config.untrained_token);
  return config;
}

}  // namespace

ModelConfig parse_config(const Json& json) {
  const auto type = key_or<std::string>(json, "model_type", "");
  require_one_of("The model's model_type", type, {"llama", "qwen2", "qwen3", "mistral", "gpt2"});
  require(key_or(json, "quantization_config", Json()).is_null(),
          "The model has a quantization_config, and Burnish does not implement quantisation. Use the "
          "unquantised model.");
  require_switch(json, "is_causal", true);
  if (!type.starts_with("qwen")) require_uniform_layers(json, type);
  ModelConfig config = type == "gpt2" ? parse_gpt2(json) : parse_llama_like(json, type);
  config.vocabulary = size_key(json, "vocab_size");
  read_key(json, "initializer_range", config.initializer_range);
  read_key(json, "pad_token_id", config.pad_token);
  // A loaded model keeps the padding index that it was built with, whatever its config has said since.
  read_key(json, "padding_idx", config.untrained_token);
  require(config.heads.queries % config.heads.keys == 0,
          "The model's num_attention_heads, {}, is not a multiple of its num_key_value_heads, {}.",
          config.heads.queries, config.heads.keys);
  require(config.heads.width % 2 == 0, "The model's head_dim is {}, and Burnish implements only even ones.",
          config.heads.width);
  return config;
}

}  // namespace burnish
