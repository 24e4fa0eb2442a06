#include "burnish/ops/sampler.h"

#include <cmath>

#include "burnish/ops/dispatch.h"
#include "burnish/ops/random_bits.h"

namespace burnish::ops {
namespace plain {
namespace {

Tensor penalise(const SamplerInputs& inputs, float penalty) {
  const Tensor& logits = inputs.logits;
  if (penalty == 1) return logits;
  return at::where(inputs.seen, at::where(logits < 0, logits * penalty, logits / penalty), logits);
}

/// Returns [rows, 1]: the lowest logit such that all higher logits have a total probability below `top_p`.
Tensor top_p_threshold(const Tensor& logits, float top_p) {
  const Tensor sorted = std::get<0>(logits.sort(1, /*descending=*/true));
  const Tensor last = (sorted.softmax(1).cumsum(1) < top_p).sum(1, true);
  return sorted.gather(1, last.clamp_max(logits.size(1) - 1));
}

Tensor truncate(Tensor logits, const SamplingParams& rule) {
  const auto cut_below = [&](const Tensor& threshold) {
    logits = logits.masked_fill(logits < threshold, -INFINITY);
  };
  if (rule.top_k > 0 && rule.top_k < logits.size(1)) {
    cut_below(std::get<0>(logits.topk(rule.top_k, 1)).amin(1, true));
  }
  if (rule.top_p < 1) cut_below(top_p_threshold(logits, rule.top_p));
  if (rule.min_p > 0) cut_below(logits.amax(1, true) + std::log(rule.min_p));
  return logits;
}

Tensor gumbel_noise(const SamplerInputs& inputs) {
  const Tensor bits = random_rows(derive_keys(inputs.keys, inputs.positions), inputs.logits.size(1));
  const Tensor uniform = ((bits.to(at::kFloat) + 0.5) * 0x1p-32).clamp_max(1 - 0x1p-24);
  return -(-(-uniform).log1p()).log();
}

}  // namespace

SamplerOutput sample(const SamplerInputs& inputs, const SamplingParams& rule) {
  const bool greedy = rule.temperature == 0;
  const Tensor penalised = penalise(inputs, rule.repetition_penalty);
  const Tensor scores =
      greedy ? penalised : truncate(penalised / rule.temperature, rule) + gumbel_noise(inputs);
  const Tensor tokens = scores.argmax(1);
  const Tensor log_probs = (greedy ? inputs.logits : inputs.logits / rule.temperature).log_softmax(1);
  return {tokens, log_probs.gather(1, tokens.unsqueeze(1)).squeeze(1)};
}

}  // namespace plain

SamplerOutput sample(Backend backend, const SamplerInputs& inputs, const SamplingParams& rule) {
  const int64_t rows = inputs.logits.size(0);
  check_tensor("The logits", inputs.logits, {rows, inputs.logits.size(1)}, at::kFloat);
  check_tensor("The sampler's keys", inputs.keys, {rows}, at::kLong);
  check_tensor("The sampler's positions", inputs.positions, {rows}, at::kLong);
  if (rule.repetition_penalty != 1)
    check_tensor("The seen tokens", inputs.seen, inputs.logits.sizes(), at::kBool);
  return dispatch(backend, plain::sample, cpu::sample, cuda::sample)(inputs, rule);
}

}  // namespace burnish::ops
