// A whole model through the CUDA back end, whose kernels run on the host.

#include "engine/repeating_environment.h"

namespace burnish {
namespace {

/// Samples in bursts onto a tape and trains from it, then has the plain back end train on the same tokens.
void expect_plain_results(const std::string& family, bool bf16, double tolerance) {
  Model model = tiny_model(family, {.bf16 = bf16});
  model.use_backend(ops::Backend::cuda);
  MemoryLimits limits = large_limits;
  limits.steps_per_sync = 4;
  GenerationOptions options = tiny_generation();
  options.max_completion_length = 6;
  Tape tape;
  const Samples samples = sample(model, limits, &tape, options);
  ASSERT_EQ(tape.layers(), tiny_layers - 1);
  const NamedTensors from_tape = pass_results(model, samples.sequences, limits, &tape);

  model.use_backend(ops::Backend::plain);
  const NamedTensors expected = pass_results(model, samples.sequences);
  EXPECT_LE(ops::relative_error(samples.log_probs, expected.at("log_probs")), tolerance);
  EXPECT_TRUE(all_agree(from_tape, expected, tolerance));
  // In bfloat16, rounding may flip a close draw.
  if (bf16) return;
  EXPECT_EQ(samples.completions, sample(model, large_limits, nullptr, options).completions);
}

class CudaModel : public EachFamily {};

// Between them these have the norms of queries and keys, a window, LayerNorm with GELU, experts and the delta
// net.
INSTANTIATE_TEST_SUITE_P(Families, CudaModel, testing::Values("qwen3", "mistral", "gpt2", "qwen3_5_moe_text"),
                         family_name);

TEST_P(CudaModel, SamplesAndTrainsAsPlainInFloat32) {
  expect_plain_results(GetParam(), /*bf16=*/false, 1e-4);
}

TEST_P(CudaModel, ContinuesEpisodesFromTheCacheAsPlainPrefillsThemAgain) {
  Model model = tiny_model(GetParam());
  model.use_backend(ops::Backend::cuda);
  MemoryLimits limits = large_limits;
  limits.steps_per_sync = 4;
  const auto run = [&](bool keeps_cache) {
    return run_turns(model, limits, keeps_cache, nullptr, 0, /*length=*/10);
  };
  const TurnResults actual = run(true);
  model.use_backend(ops::Backend::plain);
  const TurnResults expected = run(false);
  for (size_t index = 0; index < expected.episodes.size(); ++index) {
    ASSERT_EQ(actual.episodes[index].tokens, expected.episodes[index].tokens);
    EXPECT_LE(ops::relative_error(to_tensor(actual.episodes[index].log_probs),
                                  to_tensor(expected.episodes[index].log_probs)),
              1e-4);
  }
}

TEST_P(CudaModel, SamplesAndTrainsAsPlainInBfloat16) {
  // Rounding changes some picks of experts.
  expect_plain_results(GetParam() == "qwen3_5_moe_text" ? "qwen3_5_text" : GetParam(), /*bf16=*/true, 0.05);
}

}  // namespace
}  // namespace burnish
