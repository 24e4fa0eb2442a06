#pragma once

#include "burnish/core/random.h"
#include "burnish/ops/cuda/kernels/row.cuh"

namespace burnish::ops::cuda {

template <typename T>
__device__ __forceinline__ void run(const Dropout<T>& in) {
  const int64_t token = blockIdx.x;
  const int64_t column = column_in_tile(blockIdx.y);
  const auto input = row_of(in.input, token, in.width).load(column);
  const RandomKey key = derive_key(in.keys[token], in.site);
  row_of(in.output, token, in.width).store(column, [&](int i) {
    return random_bits(key, static_cast<uint32_t>(column + i)) < in.threshold
               ? 0.0F
               : input[i] / in.keep_probability;
  });
}

}  // namespace burnish::ops::cuda
