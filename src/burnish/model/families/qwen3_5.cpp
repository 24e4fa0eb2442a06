#include "burnish/model/families.h"

namespace burnish {
namespace {

DeltaNetSpec delta_net(const Json& json, const AttentionSpec& replaced, const ModuleName& name) {
  const ops::DeltaShape shape{
      read_size(json, "linear_num_key_heads", 16), read_size(json, "linear_num_value_heads", 32),
      read_size(json, "linear_key_head_dim", 128), read_size(json, "linear_value_head_dim", 128)};
  const int64_t taps = read_size(json, "linear_conv_kernel_dim", 4);
  require(shape.value_heads % shape.key_heads == 0,
          "The model's linear_num_value_heads is not a multiple of its linear_num_key_heads.");
  require(std::max(shape.key_dim, shape.value_dim) <= ops::max_delta_dim && taps <= ops::max_conv_taps,
          "Burnish implements a linear_key_head_dim and a linear_value_head_dim of at most {}, and a "
          "linear_conv_kernel_dim of at most {}.",
          ops::max_delta_dim, ops::max_conv_taps);
  const int64_t hidden = replaced.qkv.inputs;
  return {.norm = replaced.norm,
          .input = {{{name("linear_attn.in_proj_qkv"), shape.qkv_width()},
                     {name("linear_attn.in_proj_z"), shape.value_width()},
                     {name("linear_attn.in_proj_b"), shape.value_heads},
                     {name("linear_attn.in_proj_a"), shape.value_heads}},
                    hidden},
          .output = {{{name("linear_attn.out_proj"), hidden}}, shape.value_width()},
          .shape = shape,
          .taps = taps,
          .conv = name("linear_attn.conv1d.weight"),
          .log_rate = name("linear_attn.A_log"),
          .step_bias = name("linear_attn.dt_bias"),
          .head_norm = {name("linear_attn.norm"), key_or(json, "rms_norm_eps", 1e-6F)}};
}

/// On text, its RoPE over three axes is the usual one.
ModelConfig hybrid_config(const Json& json, const char* intermediate_key) {
  require_one_of("The model's hidden_act", key_or<std::string>(json, "hidden_act", "silu"),
                 {"silu", "swish"});
  const bool bias = key_or(json, "attention_bias", false);
  ModelConfig config = llama_like_config(json, {.qkv_bias = bias,
                                                .attention_output_bias = bias,
                                                .default_head_dim = 256,
                                                .intermediate_key = intermediate_key,
                                                .norm_weight_offset = 1,
                                                .has_qk_norm = true,
                                                .has_partial_rope = true});
  const auto types = key_or<std::vector<std::string>>(json, "layer_types", {});
  require(types.size() == config.layers.size() && std::ranges::count(types, "full_attention") > 0,
          "The model needs layer_types for all of its layers, with full_attention in at least one.");
  for (size_t layer = 0; layer < types.size(); ++layer) {
    require_one_of("One of the model's layer_types", types[layer], {"full_attention", "linear_attention"});
    auto& attention = std::get<AttentionSpec>(config.layers[layer].mixer);
    attention.has_gate = true;
    attention.qkv.modules.front().outputs *= 2;
    if (types[layer] == "linear_attention") config.layers[layer].mixer = delta_net(json, attention, {layer});
  }
  config.checkpoint.kept_modules = {"mtp", "visual"};
  return config;
}

}  // namespace

ModelConfig qwen3_5_config(const Json& json) {
  return hybrid_config(json, "intermediate_size");
}

ModelConfig qwen3_5_moe_config(const Json& json) {
  ModelConfig config = hybrid_config(json, "shared_expert_intermediate_size");
  for (size_t layer = 0; layer < config.layers.size(); ++layer) {
    const ModuleName name{layer};
    MlpSpec mlp = std::get<MlpSpec>(config.layers[layer].feed_forward);
    mlp.input.modules[0].name = name("mlp.shared_expert.gate_proj");
    mlp.input.modules[1].name = name("mlp.shared_expert.up_proj");
    mlp.output.modules[0].name = name("mlp.shared_expert.down_proj");
    route_to_experts(config, layer, json, "moe_intermediate_size").shared = {
        mlp.input, mlp.output, {{{name("mlp.shared_expert_gate"), 1}}, config.hidden}};
  }
  config.checkpoint.stacks_experts = true;
  return config;
}

}  // namespace burnish
