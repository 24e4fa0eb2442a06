#include "burnish/model/families.h"

namespace burnish {
namespace {

ModelConfig with_multipliers(ModelConfig config, const Json& json) {
  config.embedding_scale = key_or(json, "embedding_multiplier", 1.0F);
  config.logit_scale = 1 / read_positive(json, "logits_scaling", 1);
  for_each_layer(config, [&](auto /*name*/, AttentionSpec& attention, MlpSpec& mlp) {
    attention.heads.scale = read_positive(json, "attention_multiplier", 1);
    attention.branch.multiplier = mlp.branch.multiplier = key_or(json, "residual_multiplier", 1.0F);
  });
  return config;
}

}  // namespace

ModelConfig granite_config(const Json& json) {
  return with_multipliers(llama_config(json), json);
}

/// Granite 4's dense models have this type too, with no experts and only attention layers.
ModelConfig granite_hybrid_config(const Json& json) {
  require(key_or<int64_t>(json, "num_local_experts", 8) == 0,
          "The model has num_local_experts, which Burnish does not implement for granitemoehybrid.");
  for (const std::string& type : key_or<std::vector<std::string>>(json, "layer_types", {"mamba"}))
    require_one_of("One of the model's layer_types", type, {"full_attention", "attention"});
  const bool bias = key_or(json, "attention_bias", false);
  ModelConfig config = llama_like_config(
      json,
      {.qkv_bias = bias, .attention_output_bias = bias, .intermediate_key = "shared_intermediate_size"});
  if (key_or<std::string>(json, "position_embedding_type", "") != "rope") config.ropes.clear();
  for_each_layer(config, [&](auto name, AttentionSpec& attention, MlpSpec& mlp) {
    if (config.ropes.empty()) attention.rope.reset();
    fuse_modules(mlp.input, name("shared_mlp.input_linear"));
    fuse_modules(mlp.output, name("shared_mlp.output_linear"));
  });
  return with_multipliers(std::move(config), json);
}

}  // namespace burnish
