#include "burnish/model/families.h"

namespace burnish {

ModelConfig gpt2_config(const Json& json) {
  require_one_of("The model's activation_function",
                 key_or<std::string>(json, "activation_function", "gelu_new"),
                 {"gelu_new", "gelu_pytorch_tanh"});
  require_flag(json, "scale_attn_weights", true);
  require_flag(json, "scale_attn_by_inverse_layer_idx", false);
  require_flag(json, "add_cross_attention", false);
  const int64_t positions = read_size(json, "n_positions");
  require_full_attention(json, positions);
  const int64_t hidden = read_size(json, "n_embd");
  const int64_t intermediate = read_size(json, "n_inner", 4 * hidden);
  const int64_t layers = read_size(json, "n_layer");
  const int64_t num_heads = read_size(json, "n_head");
  require(hidden % num_heads == 0, "The model's n_embd, {}, is not a multiple of its n_head, {}.", hidden,
          num_heads);
  const ops::AttentionShape heads{
      .num_heads = num_heads, .num_kv_heads = num_heads, .head_dim = hidden / num_heads};
  require_supported(heads);
  const float epsilon = key_or(json, "layer_norm_epsilon", 1e-5F);

  ModelConfig config{.base_model_prefix = "transformer.",
                     .token_embedding = "wte",
                     .position_embedding = "wpe",
                     .learned_positions = positions,
                     .hidden = hidden,
                     .final_norm = {"ln_f", epsilon, /*is_layer_norm=*/true},
                     .tied = key_or(json, "tie_word_embeddings", true)};
  for (int64_t layer = 0; layer < layers; ++layer) {
    const auto name = [&](const char* module) { return fmt::format("h.{}.{}", layer, module); };
    const auto norm = [&](const char* module) {
      return NormSpec{name(module), epsilon, /*is_layer_norm=*/true};
    };
    const auto conv1d = [&](const char* module, int64_t inputs, int64_t outputs) {
      return LinearSpec{{{name(module), outputs}}, inputs, /*bias=*/true, /*transposed=*/true};
    };
    config.layers.push_back({AttentionSpec{.norm = norm("ln_1"),
                                           .qkv = conv1d("attn.c_attn", hidden, heads.qkv_width()),
                                           .output = conv1d("attn.c_proj", hidden, hidden),
                                           .heads = heads},
                             MlpSpec{.norm = norm("ln_2"),
                                     .input = conv1d("mlp.c_fc", hidden, intermediate),
                                     .output = conv1d("mlp.c_proj", intermediate, hidden),
                                     .activation = ops::Activation::gelu_tanh}});
  }
  return config;
}

}  // namespace burnish
