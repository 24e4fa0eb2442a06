#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace burnish {

/// What transformers calls the modules of a family of models.
struct ModuleNames {
  /// Holds the next four, and a checkpoint of the trunk alone leaves it out of their names.
  std::string trunk;
  std::string tokens;
  std::string positions;
  std::string layers;
  std::string final_norm;

  // Within a layer. The modules in a list are stacked into one matrix.
  std::string attention_norm;
  std::vector<std::string> qkv;
  std::string query_norm;
  std::string key_norm;
  std::string attention_output;
  std::string mlp_norm;
  std::vector<std::string> mlp_input;
  std::string mlp_output;

  bool transposed = false;  ///< Whether transformers keeps a layer's matrices as [in, out].

  std::string in_layer(int64_t layer, const std::string& module) const {
    return layers + "." + std::to_string(layer) + "." + module;
  }
};

inline constexpr const char* language_head_name = "lm_head";
inline constexpr const char* score_head_name = "score";
inline constexpr const char* value_head_name = "value_head";

inline ModuleNames llama_names() {
  return {.trunk = "model.",
          .tokens = "model.embed_tokens",
          .layers = "model.layers",
          .final_norm = "model.norm",
          .attention_norm = "input_layernorm",
          .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
          .query_norm = "self_attn.q_norm",
          .key_norm = "self_attn.k_norm",
          .attention_output = "self_attn.o_proj",
          .mlp_norm = "post_attention_layernorm",
          .mlp_input = {"mlp.gate_proj", "mlp.up_proj"},
          .mlp_output = "mlp.down_proj"};
}

inline ModuleNames gpt2_names() {
  return {.trunk = "transformer.",
          .tokens = "transformer.wte",
          .positions = "transformer.wpe",
          .layers = "transformer.h",
          .final_norm = "transformer.ln_f",
          .attention_norm = "ln_1",
          .qkv = {"attn.c_attn"},
          .attention_output = "attn.c_proj",
          .mlp_norm = "ln_2",
          .mlp_input = {"mlp.c_fc"},
          .mlp_output = "mlp.c_proj",
          .transposed = true};
}

}  // namespace burnish
