#pragma once

#include "burnish/ops/cuda/kernels/softmax.cuh"

namespace burnish::ops::cuda {

__device__ __forceinline__ void run(const ScoreLogits& in) {
  constexpr int threads = threads_of<ScoreLogits>;
  const int64_t token = blockIdx.x;
  const Row<const float> row = row_of(in.logits, token, in.vocabulary);
  const float scale = 1.0F / in.temperature;

  SoftmaxSums sums = SoftmaxSums::none();
  for_each_chunk<threads>(row, [&](const Logits& logits) { sums.add(logits, scale); });
  sums = sums.over_block<threads>(scale);
  if (threadIdx.x != 0) return;

  const float target = row.data[in.targets[token]];
  in.log_probs[token] = sums.log_prob(target, scale);
  in.entropy[token] = logf(sums.total) - sums.weighted / sums.total;
  in.is_argmax[token] = target >= sums.largest ? 1.0F : 0.0F;
  in.log_sum_exp[token] = sums.largest * scale + logf(sums.total);
}

template <typename T>
__device__ __forceinline__ void run(const LogitGradients<T>& in) {
  const int64_t token = blockIdx.x;
  const int64_t column = column_in_tile(blockIdx.y);
  const auto logits = row_of(in.logits, token, in.vocabulary).load(column);
  const float scale = 1.0F / in.temperature;
  const int64_t target = in.targets[token] - column;
  const float log_sum_exp = in.log_sum_exp[token];
  const float entropy = in.entropy[token];
  const float grad_log_prob = in.log_prob_gradients[token] * scale;
  const float grad_entropy = in.entropy_gradients == nullptr ? 0.0F : in.entropy_gradients[token] * scale;

  row_of(in.out, token, in.vocabulary).store(column, [&](int i) {
    const float log_prob = finite_exponent(logits[i] * scale - log_sum_exp);
    const float prob = __expf(log_prob);
    return grad_log_prob * ((i == target ? 1.0F : 0.0F) - prob) - grad_entropy * prob * (log_prob + entropy);
  });
}

}  // namespace burnish::ops::cuda
