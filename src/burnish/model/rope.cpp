#include "burnish/model/rope.h"

#include <cmath>
#include <numbers>

namespace burnish {
namespace {

float scaling_key(const Json& rope, const char* name) {
  const float value = key_or(rope, name, 0.0F);
  require(value > 0, "The model's RoPE scaling needs a positive {}.", name);
  return value;
}

/// Llama 3's scaling: divides low frequencies by the factor, keeps high ones, and interpolates between them.
float llama3_frequency(const Json& rope, float frequency) {
  const float turns =
      scaling_key(rope, "original_max_position_embeddings") * frequency / (2 * std::numbers::pi_v<float>);
  const float few = scaling_key(rope, "low_freq_factor");
  const float many = scaling_key(rope, "high_freq_factor");
  const float kept = std::clamp((turns - few) / (many - few), 0.0F, 1.0F);
  return std::lerp(frequency / scaling_key(rope, "factor"), frequency, kept);
}

}  // namespace

std::vector<float> rope_frequencies(const Json& config, int64_t width) {
  // Files from before transformers 5 have rope_scaling, and keep rope_theta beside it.
  Json rope = key_or(config, "rope_scaling", key_or(config, "rope_parameters", Json::object()));
  require(rope.is_object(), "The model's rope_parameters must be an object.");
  for (const auto& [name, value] : rope.items()) {
    require(!value.is_object(),
            "The model's rope_parameters has settings for {} alone, which Burnish does not implement.", name);
  }
  // As in transformers, the config's own value comes before the one in its rope_parameters.
  const char* context = "original_max_position_embeddings";
  rope[context] =
      key_or(config, context, key_or(rope, context, key_or(config, "max_position_embeddings", 0.0F)));
  const auto type = key_or(rope, "rope_type", key_or<std::string>(rope, "type", "default"));
  require_one_of("The model's rope_type", type, {"default", "linear", "llama3"});
  const float share = key_or(rope, "partial_rotary_factor", key_or(config, "partial_rotary_factor", 1.0F));
  require(share == 1, "The model's partial_rotary_factor is {}, and Burnish implements only 1.", share);
  const float theta = key_or(rope, "rope_theta", key_or(config, "rope_theta", 10000.0F));
  require(theta > 0, "The model's rope_theta is {}, but must be positive.", theta);

  std::vector<float> frequencies(width / 2);
  for (int64_t pair = 0; pair < width / 2; ++pair) {
    float frequency = 1 / std::pow(theta, static_cast<float>(2 * pair) / static_cast<float>(width));
    if (type == "linear") frequency /= scaling_key(rope, "factor");
    frequencies[pair] = type == "llama3" ? llama3_frequency(rope, frequency) : frequency;
  }
  return frequencies;
}

}  // namespace burnish
