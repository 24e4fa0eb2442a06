#include "burnish/ops/sampler.h"

#include <cmath>

#include "burnish/core/random.h"
#include "ops/each_backend.h"

namespace burnish::ops {
namespace {

SamplerInputs repeated_row(const Tensor& logits, int64_t rows) {
  const Tensor indices = at::arange(rows, test_device());
  return {on_device(logits).repeat({rows, 1}), at::floor_divide(indices, 100), indices % 100,
          (at::arange(logits.size(0), test_device()) == 1).repeat({rows, 1})};
}

using Sampler = EachBackend;

TEST_P(Sampler, DrawsEachTokenWithItsProbabilityAfterFiltering) {
  constexpr int64_t draws = 20000;
  const Tensor probabilities = to_tensor<float>({0.1F, 0.4F, 0.05F, 0.25F, 0.1F, 0.1F, 0});
  const std::vector<std::pair<SamplingParams, std::vector<float>>> cases{
      {{}, {2, 8, 1, 5, 2, 2, 0}},
      {{.temperature = 0.5F}, {4, 64, 1, 25, 4, 4, 0}},
      {{.temperature = 0}, {0, 1, 0, 0, 0, 0, 0}},
      {{.top_k = 2}, {0, 8, 0, 5, 0, 0, 0}},
      {{.top_k = 3}, {2, 8, 0, 5, 2, 2, 0}},  // Ties are kept.
      {{.top_p = 0.6F}, {0, 8, 0, 5, 0, 0, 0}},
      {{.top_p = 0}, {0, 1, 0, 0, 0, 0, 0}},
      {{.top_k = 2, .top_p = 0.6F}, {0, 1, 0, 0, 0, 0, 0}},  // Top-p applies after top-k.
      {{.min_p = 0.2F}, {2, 8, 0, 5, 2, 2, 0}},
      {{.repetition_penalty = 2}, {10, 16, 5, 25, 10, 10, 0}},
  };
  for (const auto& [rule, weights] : cases) {
    const SamplerOutput sampled = sample(backend, repeated_row(probabilities.log(), draws), rule);
    const Tensor shares = to_tensor(weights) / to_tensor(weights).sum();
    const Tensor deviation = (draws * shares * (1 - shares)).sqrt();
    const Tensor counts = sampled.tokens.cpu().bincount({}, 7);
    EXPECT_TRUE(((counts - draws * shares).abs() <= 4 * deviation).all().item<bool>()) << counts << shares;
    const Tensor log_probs =
        (probabilities.log() / (rule.temperature > 0 ? rule.temperature : 1)).log_softmax(0);
    EXPECT_TRUE(agree(sampled.log_probs, log_probs.index({sampled.tokens.cpu()})));
  }
}

TEST_P(Sampler, TakesTheLowestDrawAmongEqualLogits) {
  constexpr uint32_t vocabulary = 1000;
  const auto tokens =
      to_vector<int64_t>(sample(backend, repeated_row(at::zeros({vocabulary}), 200), {}).tokens);
  for (int64_t row = 0; row < 200; ++row) {
    const RandomKey key = derive_key(row / 100, row % 100);
    uint32_t lowest = 0;
    for (uint32_t token = 0; token < vocabulary; ++token) {
      if (random_bits(key, token) < random_bits(key, lowest)) lowest = token;
    }
    EXPECT_EQ(tokens[row], lowest);
  }
}

TEST_P(Sampler, GreedyTakesTheLowestIdAmongEquals) {
  const Tensor logits = at::zeros({40}).index_fill(0, to_tensor<int64_t>({35, 18, 21}), 1);
  EXPECT_EQ(sample(backend, repeated_row(logits, 1), {.temperature = 0}).tokens.item<int64_t>(), 18);
}

TEST_P(Sampler, StaysWithinTheVocabularyWhenLogitsAreNotFinite) {
  for (const float value : {NAN, INFINITY, -INFINITY}) {
    for (const SamplingParams& rule : {SamplingParams{}, {.temperature = 0}, {1, 5, 0.5F, 0.1F, 2}}) {
      const auto token = sample(backend, repeated_row(at::full({33}, value), 1), rule).tokens.item<int64_t>();
      EXPECT_TRUE(token >= 0 && token < 33) << token;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Sampler, both_backends(), backend_name);

}  // namespace
}  // namespace burnish::ops
