#include "burnish/program/packing.h"
#include "engine/tiny.h"

namespace burnish {
namespace {

std::vector<Sequence> grouped_sequences() {
  Draws draws(2);
  std::vector<Sequence> sequences;
  for (const Tokens& prompt : tiny_prompts()) {
    for (const int64_t length : {1, 7, 4}) {
      sequences.push_back(continued(prompt, draws.tokens(length, tiny_vocabulary)));
    }
  }
  return sequences;
}

/// The slope of the loss as one parameter moves along `direction`, by central differences.
double measured_slope(const Model& model, std::span<const Sequence> sequences, const Parameter& parameter,
                      const Tensor& direction) {
  constexpr double step = 5e-3;
  const Tensor value = model.weights().value(parameter);
  const Tensor original = value.clone();
  const auto loss_at = [&](double distance) {
    value.copy_(original + distance * direction);
    Scores scores = learn(model, sequences);
    scores.log_probs = scores.log_probs.to(at::kDouble);
    return number(mixed_loss(scores, {.outputs = {0, scores.log_probs.size(0)}}));
  };
  const double slope = (loss_at(step) - loss_at(-step)) / (2 * step);
  value.copy_(original);
  return slope;
}

void expect_finite_differences(const Model& model) {
  const std::vector<Sequence> all = grouped_sequences();
  const auto sequences = std::span(all).subspan(3, 3);
  learn(model, sequences);
  const NamedTensors gradients = take_gradients(model);
  ASSERT_FALSE(gradients.empty());
  const ops::Trial random{.device = test_device()};
  for (const auto& [name, gradient] : gradients) {
    const double size = number(gradient.norm());
    ASSERT_GT(size, 0) << name;
    // The gradient's own direction gives a slope well above rounding, and noise covers the others.
    const Tensor noise = random.floats(gradient.sizes());
    const Tensor direction = gradient / size + noise / noise.norm();
    EXPECT_NEAR(measured_slope(model, sequences, *model.weights().find(name), direction),
                number((gradient * direction).sum()), 5e-3 * size)
        << name;
  }
}

class ModelGradients : public EachFamily {
 protected:
  const std::vector<Sequence> sequences = grouped_sequences();
  Limits limits = roomy;
};
INSTANTIATE_TEST_SUITE_P(Families, ModelGradients, all_families(), family_name);

TEST_P(ModelGradients, OfAllWeightsMatchFiniteDifferences) {
  expect_finite_differences(tiny_model(GetParam(), {.head = "language_and_value"}));
}

TEST_P(ModelGradients, OfAnAdapterMatchFiniteDifferencesUnderDropout) {
  const Model model = tiny_model(GetParam(), {.lora = tiny_adapter(0.3)});
  expect_finite_differences(model);
  const Model undropped = tiny_model(GetParam(), {.lora = tiny_adapter()});
  EXPECT_GT(ops::relative_error(learn(model, sequences).log_probs, learn(undropped, sequences).log_probs),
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
      limits.activation_bytes = layers * tokens * record_bytes(model);
      ASSERT_GT(limits.recomputed_layers(model, tokens), 0);
      EXPECT_TRUE(all_agree(pass_results(model, sequences, limits), kept, 0));
    }
  }
}

TEST_P(ModelGradients, AreTheSameHoweverTheHeadIsCut) {
  const Model model = tiny_model(GetParam(), {.head = "language_and_value"});
  learn(model, sequences);
  const NamedTensors whole = take_gradients(model);
  limits.head_chunk_tokens = 5;
  for (const bool per_token : {true, false}) {
    learn(model, sequences, limits, nullptr, per_token);
    EXPECT_TRUE(all_agree(take_gradients(model), whole));
  }
}

TEST_P(ModelGradients, AccumulateInTiedAndUntiedHeads) {
  const Model model = tiny_model(GetParam());
  const auto first = std::span(sequences).first(5);
  const auto second = std::span(sequences).subspan(5);
  learn(model, first);
  NamedTensors sum = take_gradients(model);
  ASSERT_EQ(sum.contains("lm_head.weight"), GetParam() != "gpt2");
  learn(model, second);
  for (const auto& [name, gradient] : take_gradients(model)) sum[name] += gradient;

  learn(model, first);
  learn(model, second);
  EXPECT_TRUE(all_agree(take_gradients(model), sum));
}

TEST_P(ModelGradients, ReachTheTrunkThroughFrozenWeights) {
  const Model whole = tiny_model(GetParam());
  NamedTensors expected = pass_results(whole, sequences);
  ModelOptions options;
  for (const Parameter& parameter : whole.weights().parameters()) {
    if (parameter.name.starts_with(whole.config().names.in_layer(1, ""))) continue;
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
