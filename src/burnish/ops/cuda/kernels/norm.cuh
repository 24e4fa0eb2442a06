#pragma once

// These kernels make several passes over a row. After the first pass, it comes from the L1 cache.

#include "burnish/ops/cuda/kernels/reduce.cuh"
#include "burnish/ops/cuda/kernels/row.cuh"

namespace burnish::ops::cuda {

/// Sums over a row with the whole block. `terms_at(column)` loads a pack, and returns a function that maps an
/// index in the pack to a term.
template <typename Terms>
__device__ __forceinline__ auto sum_over_row(int64_t width, Terms terms_at) {
  decltype(terms_at(0)(0)) sum = {};
  for_each_pack(width, [&](int64_t column) {
    const auto term = terms_at(column);
#pragma unroll
    for (int i = 0; i < pack_size; ++i) {
      if (column + i < width) sum = sum + term(i);
    }
  });
  return block_reduce<block_threads>(sum, Plus());
}

template <typename T>
__device__ __forceinline__ void run(const AddNorm<T>& in) {
  const int64_t token = blockIdx.x;
  const auto sum_at = [&](int64_t column) {
    const auto residual = row_of(in.residual, token, in.width).load(column);
    const auto delta = row_of(in.delta, token, in.width).load(column);
    return [=](int i) { return residual[i] + delta[i]; };
  };

  const float mean = in.bias == nullptr ? 0.0F : sum_over_row(in.width, sum_at) / in.width;
  const float squares = sum_over_row(in.width, [&](int64_t column) {
    return [mean, sum = sum_at(column)](int i) { return (sum(i) - mean) * (sum(i) - mean); };
  });
  const float scale = rsqrtf(squares / in.width + in.epsilon);

  for_each_pack(in.width, [&](int64_t column) {
    const auto weight = row_of(in.weight, 0, in.width).load(column);
    const auto bias = row_of(in.bias, 0, in.width).load(column);
    const auto sum = sum_at(column);
    row_of(in.sum, token, in.width).store(column, sum);
    row_of(in.normed, token, in.width).store(column, [&](int i) {
      return (sum(i) - mean) * scale * (weight[i] + in.weight_offset) + bias[i];
    });
  });
}

/// Sums over a row, of its centred values c and the weighted gradients g.
struct NormSums {
  float squares;    ///< c * c
  float products;   ///< g * c
  float gradients;  ///< g

  __device__ __forceinline__ NormSums operator+(NormSums other) const {
    return {squares + other.squares, products + other.products, gradients + other.gradients};
  }
};

template <typename T>
__device__ __forceinline__ void norm_backward_row(const AddNormBackward<T>& in, int64_t token) {
  const Row<const float> sums = row_of(in.sum, token, in.width);
  const Row<const T> gradients = row_of(in.normed_gradient, token, in.width);
  const Row<const T> weights = row_of(in.weight, 0, in.width);
  const auto sum_at = [&](int64_t column) { return [sum = sums.load(column)](int i) { return sum[i]; }; };

  const float mean = in.is_centred ? sum_over_row(in.width, sum_at) / in.width : 0.0F;
  const NormSums total = sum_over_row(in.width, [&](int64_t column) {
    return [mean, offset = in.weight_offset, sum = sums.load(column), gradient = gradients.load(column),
            weight = weights.load(column)](int i) {
      const float centred = sum[i] - mean;
      const float weighted = gradient[i] * (weight[i] + offset);
      return NormSums{centred * centred, weighted * centred, weighted};
    };
  });
  const float scale = rsqrtf(total.squares / in.width + in.epsilon);
  const float projection = total.products * scale / in.width;
  const float mean_gradient = in.is_centred ? total.gradients / in.width : 0.0F;

  const Row<float> weight_partials = row_of(in.weight_partials, blockIdx.x, in.width);
  const Row<float> bias_partials = row_of(in.bias_partials, blockIdx.x, in.width);
  for_each_pack(in.width, [&](int64_t column) {
    const auto later = row_of(in.residual_gradient, token, in.width).load(column);
    const auto weight_partial = weight_partials.load(column);
    const auto bias_partial = bias_partials.load(column);
    const auto sum = sums.load(column);
    const auto gradient = gradients.load(column);
    const auto weight = weights.load(column);
    const auto normed = [&](int i) { return (sum[i] - mean) * scale; };
    row_of(in.sum_gradient, token, in.width).store(column, [&](int i) {
      return later[i] +
             scale * (gradient[i] * (weight[i] + in.weight_offset) - mean_gradient - normed(i) * projection);
    });
    weight_partials.store(column, [&](int i) { return weight_partial[i] + gradient[i] * normed(i); });
    bias_partials.store(column, [&](int i) { return bias_partial[i] + gradient[i]; });
  });
}

template <typename T>
__device__ __forceinline__ void run(const AddNormBackward<T>& in) {
  for (int64_t token = blockIdx.x; token < in.tokens; token += gridDim.x) norm_backward_row(in, token);
}

}  // namespace burnish::ops::cuda
