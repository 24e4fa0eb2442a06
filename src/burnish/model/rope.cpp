#include "burnish/model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "burnish/model/families.h"

namespace burnish {
namespace {

constexpr const char* original_positions_key = "original_max_position_embeddings";

float scaling_key(const Json& rope, const char* name) {
  const float value = key_or(rope, name, 0.0F);
  require(value > 0, "The model's RoPE scaling needs a positive {}.", name);
  return value;
}

/// Llama 3's scaling: divides low frequencies by the factor, keeps high ones, and interpolates between them.
float llama3_frequency(const Json& rope, float frequency) {
  const float turns = scaling_key(rope, original_positions_key) * frequency / (2 * std::numbers::pi_v<float>);
  const float few = scaling_key(rope, "low_freq_factor");
  const float many = scaling_key(rope, "high_freq_factor");
  const float kept = std::clamp((turns - few) / (many - few), 0.0F, 1.0F);
  return std::lerp(frequency / scaling_key(rope, "factor"), frequency, kept);
}

/// The factor of YaRN and LongRoPE, which the config may leave to the ratio of its two context lengths.
float context_factor(const Json& rope, const Json& config) {
  const float ratio =
      key_or(config, "max_position_embeddings", 0.0F) / scaling_key(rope, original_positions_key);
  const float factor = key_or(rope, "factor", ratio);
  require(factor > 0, "The model's RoPE scaling needs a positive factor.");
  return factor;
}

/// YaRN keeps the pairs that turn often within the original context, divides the frequencies of those that
/// turn rarely by the factor, and interpolates between them by the pair's index.
void apply_yarn(const Json& rope, float factor, double theta, RopeSpec& spec) {
  const auto nonzero_or = [&](const char* name, double fallback) {
    const double value = key_or(rope, name, 0.0);
    return value != 0 ? value : fallback;
  };
  const auto pairs = static_cast<double>(spec.frequencies.size());
  const auto pair_with_turns = [&](double turns) {
    return pairs * std::log(scaling_key(rope, original_positions_key) / (2 * std::numbers::pi * turns)) /
           std::log(theta);
  };
  const double fast = pair_with_turns(nonzero_or("beta_fast", 32));
  const double slow = pair_with_turns(nonzero_or("beta_slow", 1));
  const bool truncates = key_or(rope, "truncate", true);
  const double first = std::max(truncates ? std::floor(fast) : fast, 0.0);
  const double last = std::min(truncates ? std::ceil(slow) : slow, 2 * pairs - 1);
  const double span = last == first ? 0.001 : last - first;
  for (size_t pair = 0; pair < spec.frequencies.size(); ++pair) {
    const auto scaled = static_cast<float>(std::clamp((static_cast<double>(pair) - first) / span, 0.0, 1.0));
    spec.frequencies[pair] = std::lerp(spec.frequencies[pair], spec.frequencies[pair] / factor, scaled);
  }

  const auto magnitude = [&](double weight) { return 1 + 0.1 * weight * std::log(std::max(factor, 1.0F)); };
  const double own = nonzero_or("mscale", 0);
  const double all = nonzero_or("mscale_all_dim", 0);
  const double usual = own != 0 && all != 0 ? magnitude(own) / magnitude(all) : magnitude(1);
  spec.attention_factor = key_or(rope, "attention_factor", static_cast<float>(usual));
}

void apply_long_rope(const Json& rope, float factor, RopeSpec& spec) {
  const auto divided_by = [&](const char* name) {
    std::vector<float> values = key_or<std::vector<float>>(rope, name, {});
    require(values.size() == spec.frequencies.size() &&
                std::ranges::all_of(values, [](float one) { return one > 0; }),
            "The model's RoPE scaling needs a {} of {} positive numbers.", name, spec.frequencies.size());
    std::ranges::transform(spec.frequencies, values, values.begin(), std::divides());
    return values;
  };
  spec.long_frequencies = divided_by("long_factor");
  spec.frequencies = divided_by("short_factor");
  const float usual =
      std::sqrt(1 + std::log(std::max(factor, 1.0F)) / std::log(scaling_key(rope, original_positions_key)));
  spec.attention_factor = key_or(rope, "attention_factor", usual);
}

std::string rope_type(const Json& rope) {
  return key_or(rope, "rope_type", key_or<std::string>(rope, "type", "default"));
}

RopeSpec parse_rope(Json rope, const Json& config, int64_t head_dim, bool may_be_partial) {
  rope[original_positions_key] =
      key_or(rope, original_positions_key, key_or(config, "max_position_embeddings", 0.0F));
  const std::string type = rope_type(rope);
  require_one_of("The model's rope_type", type, {"default", "linear", "llama3", "yarn", "longrope"});
  const double share = key_or(rope, "partial_rotary_factor", key_or(config, "partial_rotary_factor", 1.0));
  const auto width = static_cast<int64_t>(static_cast<double>(head_dim) * std::clamp(share, 0.0, 2.0));
  require(share == 1 || (may_be_partial && share < 1 && width > 0 && width % 2 == 0),
          "The model's partial_rotary_factor is {}, which Burnish does not implement for it.", share);
  const float theta = key_or(rope, "rope_theta", key_or(config, "rope_theta", 10000.0F));
  require(theta > 0, "The model's rope_theta is {}, but must be positive.", theta);

  RopeSpec spec{.original_positions = static_cast<int64_t>(key_or(rope, original_positions_key, 0.0))};
  for (int64_t pair = 0; pair < width / 2; ++pair) {
    float frequency = 1 / std::pow(theta, static_cast<float>(2 * pair) / static_cast<float>(width));
    if (type == "linear") frequency /= scaling_key(rope, "factor");
    spec.frequencies.push_back(type == "llama3" ? llama3_frequency(rope, frequency) : frequency);
  }
  if (type == "yarn") apply_yarn(rope, context_factor(rope, config), theta, spec);
  if (type == "longrope") apply_long_rope(rope, context_factor(rope, config), spec);
  return spec;
}

}  // namespace

RopeSpec read_rope(const Json& config, int64_t head_dim, bool may_be_partial) {
  // Files from before transformers 5 have rope_scaling, and keep rope_theta beside it.
  Json rope = key_or(config, "rope_scaling", key_or(config, "rope_parameters", Json::object()));
  require(rope.is_object(), "The model's rope_parameters must be an object.");
  for (const auto& [name, value] : rope.items()) {
    require(!value.is_object(),
            "The model's rope_parameters has settings for {} alone, which Burnish does not implement for it.",
            name);
  }
  // As in transformers, the config's own value comes before the one in its rope_parameters.
  if (const Json own = key_or(config, original_positions_key, Json()); !own.is_null())
    rope[original_positions_key] = own;
  return parse_rope(std::move(rope), config, head_dim, may_be_partial);
}

RopeSpec read_layer_rope(const Json& config, int64_t head_dim, bool is_sliding) {
  // In files from before transformers 5, only full attention is scaled.
  const float local_theta = key_or(config, "rope_local_base_freq", key_or(config, "rope_theta", 10000.0F));
  const Json older =
      is_sliding ? Json{{"rope_theta", local_theta}} : key_or(config, "rope_scaling", Json::object());
  const char* layer_type = is_sliding ? "sliding_attention" : "full_attention";
  const Json rope = key_or(key_or(config, "rope_parameters", Json::object()), layer_type, older);
  require(rope.is_object(), "The model's rope_parameters for {} must be an object.", layer_type);
  require(rope_type(rope) != "longrope", "Burnish does not implement longrope for {} alone.", layer_type);
  require_flag(rope, "truncate", true);  // transformers does not read it here.
  return parse_rope(rope, config, head_dim, /*may_be_partial=*/false);
}

RotaryEmbedding::RotaryEmbedding(const RopeSpec& spec, at::Device device)
    : spec_(spec), frequencies_(to_tensor(spec.frequencies, device)) {
  if (!spec.long_frequencies.empty()) long_frequencies_ = to_tensor(spec.long_frequencies, device);
}

Rotation RotaryEmbedding::rotation(const Tensor& positions, const Tensor& is_long) const {
  const Tensor column = positions.unsqueeze(1);
  Tensor frequencies = frequencies_;
  if (long_frequencies_.defined()) {
    const Tensor chosen = is_long.defined() ? is_long.unsqueeze(1) : column >= spec_.original_positions;
    frequencies = at::where(chosen, long_frequencies_, frequencies_);
  }
  const Tensor angles = column * frequencies;
  Rotation rotation{at::cat({angles.cos(), angles.sin()}, 1)};
  if (spec_.attention_factor != 1) rotation.cosines_and_sines.mul_(spec_.attention_factor);
  if (spec_.query_scale_beta != 0) {
    rotation.query_scale = at::floor_divide(column, spec_.original_positions)
                               .to(at::kFloat)
                               .log1p_()
                               .mul_(spec_.query_scale_beta)
                               .add_(1);
  }
  return rotation;
}

}  // namespace burnish
