#pragma once

// The CUDA back end. Each function has the same contract as the public operator of its name.

#include <memory>
#include <vector>

#include "burnish/ops/activation.h"
#include "burnish/ops/adamw.h"
#include "burnish/ops/causal_conv.h"
#include "burnish/ops/cuda/available.h"
#include "burnish/ops/delta_passes.h"
#include "burnish/ops/grouped_matmul.h"
#include "burnish/ops/head.h"
#include "burnish/ops/lora.h"
#include "burnish/ops/matmul.h"
#include "burnish/ops/norm.h"
#include "burnish/ops/paged_attention.h"
#include "burnish/ops/qk_norm.h"
#include "burnish/ops/quantized.h"
#include "burnish/ops/sampler.h"

namespace burnish::ops::cuda {

void matmul(const Tensor& left, const Tensor& right, const Tensor& out, Write write);
void linear(const Tensor& input, const Tensor& weight, const Tensor& bias, const Tensor& out);
void lora_expand(const Tensor& low_rank, const Tensor& up, std::span<const Range> columns, float scale,
                 const Tensor& out);
void grouped_matmul(const Tensor& left, const Tensor& right, const ExpertGroups& groups, const Tensor& out,
                    Write write);
void grouped_weight_gradient(const Tensor& left, const Tensor& right, const ExpertGroups& groups,
                             const Tensor& sum);

void dequantize(const QuantizedMatrix& matrix, const Tensor& out);
void quantized_linear(const Tensor& input, const QuantizedMatrix& weight, const Tensor& bias,
                      const Tensor& out);
void quantized_grouped_matmul(const Tensor& left, const QuantizedExperts& right, const ExpertGroups& groups,
                              const Tensor& out);

NormOutput add_norm(const Tensor& residual, const Tensor& delta, const Norm& norm);
Tensor add_norm_backward(const Tensor& normed_gradient, const Tensor& sum_gradient, const Tensor& sum,
                         const Norm& norm, const NormGradients& gradients);

Tensor activate(Activation activation, const Tensor& input);
Tensor activate_backward(Activation activation, const Tensor& output_gradient, const Tensor& input,
                         const Tensor& output);

void rope_and_store(const Tensor& qkv, AttentionShape heads, const Tensor& rotation, const LayerCache& cache,
                    const Tensor& slots);
void rope_backward(const Tensor& qkv_gradient, AttentionShape heads, const Tensor& rotation);
Tensor qk_norm_rope_and_store(const Tensor& qkv, AttentionShape heads, const QkNorm& norm,
                              const Tensor& rotation, const LayerCache& cache, const Tensor& slots);
void qk_norm_rope_backward(const Tensor& qkv_gradient, const Tensor& unnormed, AttentionShape heads,
                           const QkNorm& norm, const Tensor& rotation, const QkNormGradients& gradients);

std::shared_ptr<const LayoutIndex> index_layout(const std::vector<Segment>& segments, at::Device device);
AttentionOutput attention(const Tensor& qkv, AttentionShape heads, const Layout& layout, int64_t window,
                          const Tensor& past);
Tensor attention_backward(const Tensor& output_gradient, const Tensor& qkv, const AttentionOutput& attended,
                          AttentionShape heads, const Layout& layout, int64_t window);
AttentionOutput paged_attention(const Tensor& qkv, AttentionShape heads, const LayerCache& cache,
                                const PageTable& table, int64_t window);

/// logits [chunk, vocabulary] are float32, and not yet divided by the temperature.
RowScores score_logits(const Tensor& logits, const Tensor& targets, float temperature);

/// Writes the gradient with respect to the unscaled logits into `out`, which is in the compute dtype and may
/// alias `logits`.
void logit_gradients(const Tensor& logits, const Tensor& targets, float temperature, const RowScores& scores,
                     const ScoreGradients& gradients, const Tensor& out);

/// `taps` is the weight as [taps, channels] in float32. The backward pass returns its gradient.
Tensor causal_conv(const Tensor& input, const Tensor& taps, const Tensor& sources);
Tensor causal_conv_backward(const Tensor& output_gradient, const Tensor& input, const Tensor& taps,
                            const ConvIndex& index, const Tensor& input_gradient);
void delta_chunks(DeltaPass pass, const DeltaPasses& passes, Range depth);
Tensor delta_rule_step(const DeltaInputs& inputs, DeltaShape shape, const Tensor& states,
                       const Tensor& slots);

SamplerOutput sample(const SamplerInputs& inputs, const SamplingParams& rule);

Tensor sum_of_squares(const Tensor& values);
void adamw(const AdamBuffers& buffers, const AdamStep& step);

Tensor dropout(const Tensor& input, const Tensor& keys, int64_t site, float probability);

}  // namespace burnish::ops::cuda
