#include "burnish/ops/sampler.h"

#include "burnish/ops/graph.h"
#include "cuda/compare.h"

namespace burnish::ops {
namespace {

constexpr std::array<SamplingParams, 11> sampling_rules = {{{},
                                                            {.temperature = 0, .repetition_penalty = 3},
                                                            {.temperature = 0.6F},
                                                            {.top_k = 1},
                                                            {.top_k = 7},
                                                            {.top_p = 0},
                                                            {.temperature = 1.5F, .top_p = 0.43F},
                                                            {.temperature = 2, .min_p = 0.3F},
                                                            {.repetition_penalty = 1.7F},
                                                            {.top_k = 20, .top_p = 0.61F},
                                                            {1.3F, 25, 0.9F, 0.1F, 1.2F}}};

SamplerInputs inputs_with(const Tensor& logits) {
  return {
      on_device(logits), on_device(at::randint(INT64_MIN / 2, INT64_MAX / 2, {logits.size(0)}, at::kLong)),
      on_device(at::randint(500, {logits.size(0)}, at::kLong)), on_device(at::rand(logits.sizes()) < 0.4)};
}

/// Rounded to bfloat16, the logits have many ties.
TEST_P(CudaTest, SamplerDrawsThePlainTokensUnderEveryRule) {
  for (const int64_t vocabulary : {1, 37, 8203}) {
    const Tensor logits = random({vocabulary == 37 ? 12 : 3, vocabulary}).to(at::kFloat) * 2;
    logits[0] -= 30;
    logits[1].slice(0, 1, vocabulary, 3).fill_(-INFINITY);
    logits[2].round_();
    const SamplerInputs inputs = inputs_with(logits);
    for (size_t rule = 0; rule < sampling_rules.size(); ++rule) {
      SCOPED_TRACE(testing::Message() << "rule " << rule);
      expect_plain_results([&](Backend backend) {
        const SamplerOutput sampled = sample(backend, inputs, sampling_rules[rule]);
        return std::vector{sampled.tokens, sampled.log_probs};
      });
    }
  }
}

TEST(CudaKernels, SamplerEndsWithinTheVocabularyOnAnyLogits) {
  const Tensor logits = to_tensor<float>({NAN, NAN, NAN, -INFINITY, -INFINITY, -INFINITY, 1, INFINITY, NAN,
                                          -3e38F, -2.5e38F, -2.5e38F})
                            .view({4, 3});
  for (SamplingParams rule : sampling_rules) {
    rule.temperature /= 4;
    const Tensor tokens = sample(Backend::cuda, inputs_with(logits), rule).tokens;
    EXPECT_TRUE(((tokens >= 0) & (tokens < 3)).all().item<bool>());
  }
}

TEST(CudaGraphs, AReplayableStepTakesEffectOnceACall) {
  // With the kernels on the host, a capture returns the step itself, so cuda:0 need not exist.
  const at::Device gpu = test_device().is_cuda() ? test_device() : at::Device(at::kCUDA, 0);
  for (const at::Device device : {at::Device(at::kCPU), gpu}) {
    const Tensor runs = at::zeros({1}, test_device());
    const std::function<void()> step = make_graphed_callable(device, [&] { runs.add_(1); });
    for (int calls = 0; calls < 4; ++calls) {
      EXPECT_EQ(runs.item<float>(), calls);
      step();
    }
  }
}

}  // namespace
}  // namespace burnish::ops
