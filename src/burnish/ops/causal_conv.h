#pragma once

// A causal, depthwise convolution followed by SiLU. It restarts at each sequence and follows shared prefixes.

#include "burnish/ops/attention.h"

namespace burnish::ops {

/// Which rows each token's convolution reads. All are int64.
struct ConvIndex {
  Tensor sources;  ///< [tokens, taps]: the oldest row first, and -1 before the sequence's start.
  // The backward pass needs the reverse: for each row, the elements of `sources` that name it.
  Tensor reader_starts;  ///< [tokens + 1]
  Tensor readers;
};

ConvIndex index_conv(const std::vector<Segment>& segments, int64_t taps, at::Device device);

/// Convolves the first columns of `input` [rows, width] with `weight` [channels, taps], and returns [tokens,
/// channels]. Those three are in the compute dtype.
Tensor causal_conv(Backend backend, const Tensor& input, const Tensor& weight, const Tensor& sources);

/// Writes the first `channels` columns of `input_gradient`, which has the shape of `input`, and adds into the
/// optional `weight_gradient` in float32. It may overwrite `output_gradient`.
void causal_conv_backward(Backend backend, const Tensor& output_gradient, const Tensor& input,
                          const Tensor& weight, const ConvIndex& index, const Tensor& input_gradient,
                          const Tensor& weight_gradient);

}  // namespace burnish::ops
