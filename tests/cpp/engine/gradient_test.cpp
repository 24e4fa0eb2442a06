#include "burnish/program/packing.h"
#include "engine/tiny.h"

namespace burnish {
namespace {

std::vector<Sequence> grouped_sequences() {
  RandomInts random(2);
  std::vector<Sequence> sequences;
  for (const Tokens& prompt : tiny_prompts()) {
    for (const int64_t length : {1, 7, 4}) {
      sequences.push_back(prompt_and_completion(prompt, random.tokens(length, tiny_vocabulary)));
    }
  }
  return sequences;
}

/// The slope of the loss as one parameter moves along `direction`, by central differences.
double measured_slope(const Model& model, std::span<const Sequence> sequences, const Parameter& parameter,
                      const Tensor& direction, double step) {
  const Tensor value = model.weights().value(parameter);
  const Tensor original = value.clone();
  const auto loss_at = [&](double distance) {
    value.copy_(original + distance * direction);
    TokenOutputs scores = run_training_pass(model, sequences);
    scores.log_probs = scores.log_probs.to(at::kDouble);
    return number(mixed_loss(scores, {.outputs = {0, scores.log_probs.size(0)}}));
  };
  const double slope = (loss_at(step) - loss_at(-step)) / (2 * step);
  value.copy_(original);
  return slope;
}

void expect_finite_differences(const Model& model) {
  std::vector<Sequence> all = grouped_sequences();
  const auto sequences = std::span(all).subspan(3, 3);
  // The loss jumps where a router changes its pick, so the picks are fixed.
  for (Sequence& sequence : sequences) {
    if (!model.has_expert_picks()) break;
    const Tensor tokens = to_tensor(sequence.tokens).view({-1, 1, 1}) + at::arange(2);
    sequence.expert_picks = tokens.remainder(7).expand({-1, tiny_layers, -1}).to(at::kShort).contiguous();
  }
  run_training_pass(model, sequences);
  const NamedTensors gradients = take_gradients(model);
  ASSERT_FALSE(gradients.empty());
  const ops::RandomInputs random{.device = test_device()};
  for (const auto& [name, gradient] : gradients) {
    const double size = number(gradient.norm());
    ASSERT_GT(size, 0) << name;
    // The gradient's own direction gives a slope well above rounding, and noise covers the others.
    const Tensor noise = random.floats(gradient.sizes());
    const Tensor direction = gradient / size + noise / noise.norm();
    // Where the slope is small, a short step would measure only the rounding of the loss.
    const double step = std::clamp(1e-3 / size, 5e-3, 4e-2);
    EXPECT_NEAR(measured_slope(model, sequences, *model.weights().find(name), direction, step),
                number((gradient * direction).sum()), 5e-3 * size)
        << name;
  }
}

size_t bytes_of(const std::vector<Tensor>& tensors) {
  size_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += tensor.defined() ? tensor.nbytes() : 0;
  return bytes;
}

class ModelGradients : public EachFamily {
 protected:
  const std::vector<Sequence> sequences = grouped_sequences();
  MemoryLimits limits = large_limits;
};
INSTANTIATE_TEST_SUITE_P(Families, ModelGradients, all_families(), family_name);

TEST_P(ModelGradients, OfAllWeightsMatchFiniteDifferences) {
  expect_finite_differences(tiny_model(GetParam(), {.head = "language_and_value"}));
}

TEST_P(ModelGradients, OfAnAdapterMatchFiniteDifferencesUnderDropout) {
  const Model model = tiny_model(GetParam(), {.lora = tiny_adapter(0.3)});
  expect_finite_differences(model);
  LoraOptions without_dropout = tiny_adapter(0.3);
  without_dropout.lora_dropout = 0;
  const Model undropped = tiny_model(GetParam(), {.lora = without_dropout});
  if (model.has_expert_picks()) expect_finite_differences(tiny_model(GetParam(), {.lora = tiny_adapter()}));
  EXPECT_GT(ops::relative_error(run_training_pass(model, sequences).log_probs,
                                run_training_pass(undropped, sequences).log_probs),
            1e-3);
}

TEST_P(ModelGradients, AreTheSameWhetherOrNotPromptsAreShared) {
  ASSERT_LT(pack(sequences).tokens.size(), 100);
  limits.micro_batch_tokens = 1;
  for (const ModelOptions& options : {ModelOptions{}, ModelOptions{.lora = tiny_adapter(0.3)}}) {
    const Model model = tiny_model(GetParam(), options);
    EXPECT_TRUE(all_agree(pass_results(model, sequences), pass_results(model, sequences, limits)));
  }
}

TEST_P(ModelGradients, AreTheSameBitsWhenRecomputed) {
  for (const ModelOptions& options :
       {ModelOptions{}, ModelOptions{.bf16 = true}, ModelOptions{.lora = tiny_adapter(0.3)}}) {
    const Model model = tiny_model(GetParam(), options);
    const NamedTensors kept = pass_results(model, sequences);
    const int64_t tokens = std::ssize(pack(sequences).tokens);
    for (const int64_t layers : {1, 3}) {
      limits.activation_bytes = layers * tokens * model.max_layer_sizes().record_bytes;
      ASSERT_GT(limits.recomputed_layers(model, tokens), 0);
      EXPECT_TRUE(all_agree(pass_results(model, sequences, limits), kept, 0));
    }
  }
}

TEST_P(ModelGradients, NeedRecordsOfTheSizeThatBlocksReport) {
  for (const bool bf16 : {false, true}) {
    const Model model = tiny_model(GetParam(), {.bf16 = bf16});
    const Batch batch = make_batch(model, sequences, pack(sequences));
    const BlockContext context = model.context(batch);
    const Block& layer = model.block(1);
    const std::unique_ptr<Record> record = layer.make_record();
    layer.forward(context, model.block(0).forward(context, {}, *model.block(0).make_record()), *record);
    size_t bytes = 0;
    for (const Tensor* activation : record->activations())
      bytes += activation->defined() ? activation->nbytes() : 0;
    EXPECT_EQ(bytes, batch.tokens.numel() * layer.sizes().record_bytes);
    EXPECT_EQ(record->input().nbytes(), batch.tokens.numel() * layer.sizes().input_bytes);
    const ops::LayerCache cache = layer.make_cache(model.weights(), /*pages=*/1);
    const RecurrentCache states = layer.make_states(model.weights(), /*slots=*/1);
    EXPECT_EQ(bytes_of({cache.keys, cache.values}), ops::page_tokens * layer.sizes().cache_bytes);
    EXPECT_EQ(bytes_of({states.conv_inputs, states.states}), layer.sizes().state_bytes);
  }
}

TEST(RouterReplay, TrainsOnTheExpertsThatWereSampledWithAfterTheRouterHasChanged) {
  const Model model = tiny_model("qwen3_moe");
  Profiler profiler(model.device());
  const GenerationOptions options = tiny_generation();
  std::vector<Sequence> replayed;
  for (const Episode& episode : generate({.model = model,
                                .options = options,
                                .limits = large_limits,
                                .profiler = profiler,
                                .records_routing = true},
                                         tiny_prompts(), /*key=*/7)) {
    replayed.emplace_back(episode.sequence()).expert_picks = episode.picks_tensor(model);
    ASSERT_EQ(replayed.back().expert_picks.size(0), std::ssize(episode.tokens));
  }
  EXPECT_TRUE(all_agree(pass_results(model, replayed), pass_results(model, sample(model).sequences)));

  // The first layer's router now prefers the experts that it avoided, so only replay reaches the old ones.
  const std::vector<Sequence> one{prompt_and_completion({replayed[0].tokens[0]}, {replayed[0].tokens[1]})};
  std::vector<Sequence> one_replayed = one;
  one_replayed[0].expert_picks = replayed[0].expert_picks;
  model.weights().value(*model.weights().find("model.layers.0.mlp.gate.weight")).neg_();
  const auto trained_experts = [&](const std::vector<Sequence>& sequences) {
    const Tensor gradient = pass_results(model, sequences).at("model.layers.0.mlp.experts.down_proj");
    return to_vector<int64_t>(gradient.flatten(1).any(1).nonzero());
  };
  const std::vector<int64_t> sampled = to_vector<int64_t>(std::get<0>(replayed[0].expert_picks[0][0].sort()));
  EXPECT_EQ(trained_experts(one_replayed), sampled);
  EXPECT_NE(trained_experts(one), sampled);
}

TEST(MixedLayers, GenerateAndTrainEachByItsOwnSpec) {
  // Layers 1 and 2 come from a model with other heads, MLP width and RoPE, and a sliding window.
  ModelConfig config = tiny_config("qwen3");
  const ModelConfig other = parse_config({{"model_type", "mistral"},
                                          {"vocab_size", tiny_vocabulary},
                                          {"hidden_size", 32},
                                          {"intermediate_size", 24},
                                          {"num_hidden_layers", 3},
                                          {"num_attention_heads", 2},
                                          {"num_key_value_heads", 1},
                                          {"rope_theta", 50},
                                          {"sliding_window", 5}});
  config.ropes.push_back(other.ropes.front());
  for (const int layer : {1, 2}) {
    config.layers[layer] = other.layers[layer];
    std::get<AttentionSpec>(config.layers[layer].mixer).rope = 1;
  }
  const Model model = load_model(config, {.device = test_device().str(), .bf16 = false}, {});
  Tape tape;
  const Samples samples = sample(model, large_limits, &tape);
  ASSERT_EQ(tape.layers(), tiny_layers - 1);
  const NamedTensors expected = pass_results(model, samples.sequences);
  EXPECT_LE(ops::relative_error(samples.log_probs, expected.at("log_probs")), 1e-5);
  EXPECT_TRUE(all_agree(pass_results(model, samples.sequences, large_limits, &tape), expected));
  expect_finite_differences(model);
}

TEST_P(ModelGradients, AreTheSameHoweverTheHeadIsCut) {
  const Model model = tiny_model(GetParam(), {.head = "language_and_value"});
  run_training_pass(model, sequences);
  const NamedTensors full = take_gradients(model);
  limits.head_chunk_tokens = 5;
  for (const bool per_token : {true, false}) {
    run_training_pass(model, sequences, limits, nullptr, per_token);
    EXPECT_TRUE(all_agree(take_gradients(model), full));
  }
}

TEST_P(ModelGradients, AccumulateInTiedAndUntiedHeads) {
  const Model model = tiny_model(GetParam());
  const auto first = std::span(sequences).first(5);
  const auto second = std::span(sequences).subspan(5);
  run_training_pass(model, first);
  NamedTensors sum = take_gradients(model);
  ASSERT_EQ(sum.contains("lm_head.weight"), GetParam() != "gpt2");
  run_training_pass(model, second);
  for (const auto& [name, gradient] : take_gradients(model)) sum[name] += gradient;

  run_training_pass(model, first);
  run_training_pass(model, second);
  EXPECT_TRUE(all_agree(take_gradients(model), sum));
}

TEST_P(ModelGradients, ReachTheTrunkThroughFrozenWeights) {
  const Model full = tiny_model(GetParam());
  NamedTensors expected = pass_results(full, sequences);
  ModelOptions options;
  for (const Parameter& parameter : full.weights().parameters()) {
    if (parameter.name.starts_with(GetParam() == "gpt2" ? "transformer.h.1." : "model.layers.1.")) continue;
    options.frozen.insert(parameter.name);
    expected.erase(parameter.name);
  }
  ASSERT_GT(expected.size(), 1);
  EXPECT_TRUE(all_agree(pass_results(tiny_model(GetParam(), options), sequences), expected));
}

TEST_P(ModelGradients, AgreeBetweenFusedAndPlainModelsThatLeaveEachOtherAlone) {
  const Model fused = tiny_model(GetParam());
  const NamedTensors before = pass_results(fused, sequences);
  const Model plain = tiny_model(GetParam(), {.use_fused_kernels = false});
  EXPECT_TRUE(all_agree(before, pass_results(plain, sequences)));
  EXPECT_TRUE(all_agree(pass_results(fused, sequences), before, 0));
  EXPECT_EQ(fused.backend(), test_device().is_cuda() ? ops::Backend::cuda : ops::Backend::cpu);
  EXPECT_EQ(plain.backend(), ops::Backend::plain);
}

}  // namespace
}  // namespace burnish
