#pragma once

// Tiny random models, and the few things that the tests do with them.

#include <gtest/gtest.h>

#include "burnish/model/pretrained.h"
#include "burnish/ops/trial.h"
#include "burnish/rollout/generate.h"
#include "burnish/train/model_runner.h"
#include "device.h"
#include "engine/random_ints.h"

namespace burnish {

inline constexpr int64_t tiny_vocabulary = 67;
inline constexpr int64_t tiny_layers = 4;

/// The windows of Mistral, Gemma and OLMo are shorter than the tests' sequences, and GPT-2's head is tied.
inline ModelConfig tiny_config(const std::string& family) {
  Json json{{"model_type", family},
            {"vocab_size", tiny_vocabulary},
            {"initializer_range", 0.15},
            {"hidden_size", 32},
            {"intermediate_size", 40},
            {"num_hidden_layers", tiny_layers},
            {"num_attention_heads", 4},
            {"num_key_value_heads", 2},
            {"head_dim", 8},
            {"sliding_window", family == "mistral" || family == "gemma3_text" || family == "olmo3" ? 11 : 0},
            {"tie_word_embeddings", family == "gpt2"},
            {"sliding_window_pattern", 4},
            {"query_pre_attn_scalar", 12},
            {"n_embd", 32},
            {"n_layer", tiny_layers},
            {"n_head", 4},
            {"n_positions", 64},
            {"num_experts", 9},
            {"num_experts_per_tok", 2},
            {"moe_intermediate_size", 12},
            {"shared_expert_intermediate_size", 20},
            {"linear_num_key_heads", 1},
            {"linear_num_value_heads", 2},
            {"linear_key_head_dim", 6},
            {"linear_value_head_dim", 5}};
  if (family.starts_with("qwen3_5")) {
    json["layer_types"] = {"linear_attention", "full_attention", "linear_attention", "linear_attention"};
    json["rms_norm_eps"] =
        1e-2;  // Random heads give some outputs near zero, whose norm would magnify rounding.
  }
  return parse_config(json);
}

/// On the test device, in float32 unless told otherwise. No weight is left at 0 or 1, where it could hide a
/// fault.
inline Model tiny_model(const std::string& family, ModelOptions options = {}) {
  options.device = test_device().str();
  options.bf16 = options.bf16.value_or(false);
  Model model = load_model(tiny_config(family), options, {});
  const ops::RandomInputs random{.device = test_device()};
  for (const Parameter& parameter : model.weights().parameters()) {
    const Tensor value = model.weights().value(parameter);
    value.add_(random.floats(value.sizes()), 0.05);
    if (parameter.name.ends_with("dt_bias")) value.sub_(3);  // The states must last.
  }
  model.weights().refresh();
  return model;
}

inline LoraOptions tiny_adapter(double dropout = 0) {
  return {
      .r = 3,
      .lora_dropout = dropout,
      .target_modules = {"q_proj", "v_proj", "up_proj", "down_proj", "c_proj", "in_proj_qkv", "in_proj_z"},
      .target_parameters = dropout > 0
                               ? std::vector<std::string>()
                               : std::vector<std::string>{"gate_up_proj", "down_proj", "gate.weight"}};
}

/// A test that runs on a model of each family.
class EachFamily : public testing::TestWithParam<std::string> {};

inline auto all_families() {
  return testing::Values("llama", "qwen2", "qwen3", "mistral", "gpt2", "gemma3_text", "olmo3", "qwen3_moe",
                         "qwen3_5_text", "qwen3_5_moe_text");
}

inline std::string family_name(const testing::TestParamInfo<std::string>& info) {
  return info.param;
}

inline constexpr MemoryLimits large_limits{.micro_batch_tokens = 4096,
                                           .head_chunk_tokens = 4096,
                                           .activation_bytes = 1 << 30,
                                           .live_sequences = 64,
                                           .cache_bytes = 1 << 30,
                                           .tape_bytes = 1 << 30};

/// Room for this many pages in each group. Recurrent states take about as much again.
inline int64_t bytes_for(const Model& model, int64_t pages) {
  const int64_t bytes = pages * ops::page_tokens * model.cache_bytes();
  return model.state_bytes() > 0 ? bytes + std::max(bytes, 3 * model.state_bytes()) : bytes;
}

/// Of lengths around a page's. The last two start alike.
inline std::vector<Tokens> tiny_prompts() {
  RandomInts random(1);
  std::vector<Tokens> prompts{random.tokens(1, tiny_vocabulary), random.tokens(16, tiny_vocabulary),
                              random.tokens(33, tiny_vocabulary), random.tokens(21, tiny_vocabulary)};
  std::copy_n(prompts[2].begin(), 18, prompts[3].begin());
  return prompts;
}

/// Some of its completions stop early, and some reach the length.
inline GenerationOptions tiny_generation() {
  return {.num_generations = 3, .max_completion_length = 20, .stop_token_ids = {0, 1, 2, 3}};
}

/// A rollout on `tiny_prompts`, flat as a trainer reads it.
struct Samples {
  std::vector<Sequence> sequences;
  std::vector<Tokens> completions;
  Tensor log_probs;  ///< [completion tokens]
};

inline Samples sample(const Model& model, const MemoryLimits& limits = large_limits, Tape* tape = nullptr,
                      const GenerationOptions& options = tiny_generation()) {
  const std::vector<Tokens> prompts = tiny_prompts();
  Profiler profiler(model.device());
  Samples samples;
  std::vector<float> log_probs;
  for (const Episode& episode : generate({model, options, limits, profiler, tape}, prompts, /*key=*/7)) {
    samples.sequences.push_back(episode.sequence());
    samples.completions.push_back(episode.completion());
    log_probs.insert(log_probs.end(), episode.log_probs.begin(), episode.log_probs.end());
  }
  samples.log_probs = to_tensor(log_probs);
  return samples;
}

/// A loss in which every score of every output counts, each with its own weight.
inline Tensor mixed_loss(const TokenOutputs& scores, const LossChunk& part) {
  const Tensor index =
      at::arange(part.outputs.first, part.outputs.end, at::device(test_device()).dtype(at::kFloat));
  const Tensor loss = (scores.log_probs * index.cos() + scores.entropy * index.sin()).sum();
  return scores.values.defined() ? loss + (scores.values.squeeze(1) * (2 * index).cos()).sum() : loss;
}

/// Runs a training pass on `mixed_loss`, which adds to the model's gradients.
inline TokenOutputs run_training_pass(const Model& model, std::span<const Sequence> sequences,
                                      MemoryLimits limits = large_limits, Tape* tape = nullptr,
                                      bool per_token = true) {
  Profiler profiler(model.device());
  const Loss loss{.compute = mixed_loss, .per_token = per_token, .replays_routing = true};
  return ModelRunner(limits, profiler).run(model, sequences, loss, Mode::train, tape).outputs;
}

/// The gradient of each parameter that trains. The model's own are zeroed.
inline NamedTensors take_gradients(const Model& model) {
  NamedTensors gradients;
  for (const Parameter& parameter : model.weights().parameters()) {
    if (!parameter.trainable) continue;
    const Tensor gradient = model.weights().gradient(parameter);
    gradients[parameter.name] = gradient.clone();
    gradient.zero_();
  }
  return gradients;
}

/// The gradients of one training pass, and its scores as "log_probs".
inline NamedTensors pass_results(const Model& model, std::span<const Sequence> sequences,
                                 const MemoryLimits& limits = large_limits, Tape* tape = nullptr) {
  const TokenOutputs scores = run_training_pass(model, sequences, limits, tape);
  NamedTensors results = take_gradients(model);
  results["log_probs"] = scores.log_probs;
  return results;
}

/// Whether each tensor is within `tolerance` of the one expected, as a share of its largest magnitude.
inline testing::AssertionResult all_agree(const NamedTensors& actual, const NamedTensors& expected,
                                          double tolerance = 1e-4) {
  for (const auto& [name, tensor] : expected) {
    const double error = ops::relative_error(actual.at(name), tensor);
    if (error > tolerance) return testing::AssertionFailure() << name << " is off by " << error;
  }
  return testing::AssertionResult(!expected.empty() && actual.size() == expected.size());
}

}  // namespace burnish
