#include "burnish/model/families.h"

namespace burnish {

ModelConfig mistral_config(const Json& json) {
  // transformers loads a Mistral config with layer_types as another family, Ministral.
  require(key_or<std::vector<std::string>>(json, "layer_types", {}).empty(),
          "The model's config sets layer_types, which Burnish does not implement for mistral.");
  ModelConfig config = llama_like_config(json, {});
  for (LayerSpec& layer : config.layers)
    std::get<AttentionSpec>(layer.mixer).sliding_window = read_sliding_window(json);
  return config;
}

}  // namespace burnish
