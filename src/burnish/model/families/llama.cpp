#include "burnish/model/families.h"
#include "burnish/model/rope.h"

namespace burnish {

ModelConfig llama_like_config(const Json& json, const LlamaVariant& variant) {
  require_one_of("The model's hidden_act", key_or<std::string>(json, "hidden_act", "silu"),
                 {"silu", "swish"});
  const int64_t hidden = read_size(json, "hidden_size");
  const int64_t intermediate = read_size(json, "intermediate_size");
  const int64_t layers = read_size(json, "num_hidden_layers");
  const int64_t num_heads = read_size(json, "num_attention_heads");
  const ops::AttentionShape heads{
      .num_heads = num_heads,
      .num_kv_heads = read_size(json, "num_key_value_heads", num_heads),
      .head_dim = read_size(json, "head_dim", variant.default_head_dim.value_or(hidden / num_heads))};
  require_supported(heads);
  const float epsilon = key_or(json, "rms_norm_eps", 1e-6F);

  ModelConfig config{.base_model_prefix = "model.",
                     .token_embedding = "model.embed_tokens",
                     .hidden = hidden,
                     .ropes = {rope_frequencies(json, heads.head_dim)},
                     .final_norm = {"model.norm", epsilon},
                     .tied = key_or(json, "tie_word_embeddings", false)};
  read_key(json, "pad_token_id", config.padding_idx);
  for (int64_t layer = 0; layer < layers; ++layer) {
    const auto name = [&](const char* module) { return fmt::format("model.layers.{}.{}", layer, module); };
    const AttentionSpec attention{
        .norm = {name("input_layernorm"), epsilon},
        .qkv = {{{name("self_attn.q_proj"), heads.query_width()},
                 {name("self_attn.k_proj"), heads.key_width()},
                 {name("self_attn.v_proj"), heads.key_width()}},
                hidden,
                variant.qkv_bias},
        .output = {{{name("self_attn.o_proj"), hidden}}, heads.query_width(), variant.attention_output_bias},
        .heads = heads,
        .rope = 0};
    const MlpSpec mlp{.norm = {name("post_attention_layernorm"), epsilon},
                      .input = {{{name("mlp.gate_proj"), intermediate}, {name("mlp.up_proj"), intermediate}},
                                hidden,
                                variant.mlp_bias},
                      .output = {{{name("mlp.down_proj"), hidden}}, intermediate, variant.mlp_bias}};
    config.layers.push_back({attention, mlp});
  }
  return config;
}

ModelConfig llama_config(const Json& json) {
  require_full_attention(json, key_or<int64_t>(json, "max_position_embeddings", 0));
  const bool attention_bias = key_or(json, "attention_bias", false);
  return llama_like_config(json, {.qkv_bias = attention_bias,
                                  .attention_output_bias = attention_bias,
                                  .mlp_bias = key_or(json, "mlp_bias", false)});
}

}  // namespace burnish
