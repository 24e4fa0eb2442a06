// Text models inside models that also read images. The engine runs only the text model.

#include "burnish/model/families.h"

namespace burnish {
namespace {

ModelConfig nested_config(const Json& json, const std::vector<std::string_view>& text_types,
                          bool default_tied) {
  Json text = key_or(json, "text_config", Json::object());
  require_one_of("The model_type of the model's text_config", key_or<std::string>(text, "model_type", ""),
                 text_types);
  text["tie_word_embeddings"] = key_or(json, "tie_word_embeddings", default_tied);
  ModelConfig config = parse_config(text);
  config.base_model_prefix = "model.language_model.";
  return config;
}

/// The checkpoints of LLaVA's kind keep the names that transformers 4 gave them.
ModelConfig with_llava_names(ModelConfig config, const char* vision_tower) {
  config.checkpoint.renames = {{"model.language_model.", "language_model.model."},
                               {"lm_head.", "language_model.lm_head."},
                               {"model.vision_tower.vision_model.", vision_tower},
                               {"model.vision_tower.", vision_tower},
                               {"model.multi_modal_projector.", "multi_modal_projector."}};
  config.checkpoint.kept_modules = {"vision_tower", "multi_modal_projector"};
  return config;
}

}  // namespace

ModelConfig gemma3_vision_config(const Json& json) {
  const ModelConfig config = nested_config(json, {"gemma3_text"}, /*default_tied=*/true);
  require(
      config.logit_cap == 0,
      "The model's text_config sets final_logit_softcapping, which Burnish does not implement for gemma3.");
  return with_llava_names(config, "vision_tower.vision_model.");
}

ModelConfig mistral3_config(const Json& json) {
  return with_llava_names(nested_config(json, {"mistral", "ministral", "ministral3"}, /*default_tied=*/true),
                          "vision_tower.");
}

ModelConfig qwen3_5_vision_config(const Json& json) {
  return nested_config(json, {"qwen3_5_text", "qwen3_5_moe_text"}, /*default_tied=*/false);
}

}  // namespace burnish
