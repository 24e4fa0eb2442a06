#include "burnish/ops/trial.h"

#include <array>
#include <cmath>

#include "burnish/core/numbers.h"
#include "burnish/ops/activation.h"
#include "burnish/ops/adamw.h"
#include "burnish/ops/causal_conv.h"
#include "burnish/ops/delta_rule.h"
#include "burnish/ops/dropout.h"
#include "burnish/ops/grouped_matmul.h"
#include "burnish/ops/head.h"
#include "burnish/ops/lora.h"
#include "burnish/ops/matmul.h"
#include "burnish/ops/norm.h"
#include "burnish/ops/paged_attention.h"
#include "burnish/ops/qk_norm.h"
#include "burnish/ops/quantized.h"
#include "burnish/ops/sampler.h"

namespace burnish::ops {
namespace {

using Results = std::vector<Tensor>;

/// A linear layer's three GEMMs. The forward one writes to a slice, and must not change the columns beside
/// it.
Results try_products(const RandomInputs& trial) {
  const int64_t outputs = 2 * trial.width + 1;
  const Tensor input = trial.values({trial.tokens, trial.width});
  const Tensor weight = trial.values({outputs, trial.width});
  const Tensor wider = trial.values({trial.tokens, outputs + 16});
  linear(trial.backend, input, weight, trial.values({outputs}), wider.narrow(1, 8, outputs));

  const Tensor output_gradient = trial.values(wider.sizes()).narrow(1, 8, outputs);
  const Tensor input_gradient = at::full_like(input, NAN);
  const Tensor weight_gradient = trial.floats(weight.sizes());
  matmul(trial.backend, output_gradient, weight, input_gradient, Write::replace);
  matmul(trial.backend, output_gradient.t(), input, weight_gradient, Write::add);
  return {wider, input_gradient, weight_gradient};
}

/// Three adapters of unequal widths, with gaps between them. On CUDA a batch of training size goes to cuBLAS.
Results try_lora_expand(const RandomInputs& trial) {
  const int64_t width = trial.width;
  const std::array<Range, 3> columns{{{0, width}, {width + 3, width + 8}, {width + 8, 3 * width + 8}}};
  Results results;
  for (const int64_t tokens : {trial.tokens, trial.tokens + 513}) {
    for (const int64_t rank : {1, 16, 21}) {
      const Tensor out = results.emplace_back(trial.values({tokens, 3 * width + 12}));
      const Tensor low_rank = trial.values({tokens, 3 * rank});
      lora_expand(trial.backend, low_rank, trial.values({3 * width + 5, rank}), columns, 0.3F, out);
    }
  }
  return results;
}

/// Each token picks three experts. All pick the first one, some twice, and none picks the last.
Results try_grouped_products(const RandomInputs& trial) {
  constexpr int64_t experts = 10;
  const int64_t picks = 3 * trial.tokens;
  const int64_t outputs = trial.width + 5;
  const ExpertGroups groups = group_by_expert(
      at::stack({trial.integers(0, 1), trial.integers(0, 2), trial.integers(1, experts - 1)}, 1), experts);
  const Tensor weight = trial.values({experts, outputs, trial.width});
  const Tensor input = trial.values({trial.tokens, trial.width});
  const Tensor output = trial.values({picks, outputs}) * NAN;
  grouped_matmul(trial.backend, input, weight.mT(), groups, output, Write::replace);

  // These have the strides of a LoRA adapter's B matrices.
  const Tensor interleaved = trial.values({outputs, experts, trial.width}).transpose(0, 1);
  const Tensor weight_gradient = trial.floats({outputs, experts, trial.width}).transpose(0, 1);
  const Tensor output_gradient = trial.values({picks, outputs});
  const Tensor input_gradient = trial.values({picks, trial.width});
  grouped_matmul(trial.backend, output_gradient, interleaved, groups, input_gradient, Write::add);
  grouped_weight_gradient(trial.backend, output_gradient, input, groups, weight_gradient);
  return {output, input_gradient, weight_gradient};
}

/// Its parts have blocks that span rows, and a last block or tile that is short.
QuantizedMatrix random_quantized(const RandomInputs& trial, QuantFormat format, int64_t parts, int64_t rows) {
  const int64_t columns = round_up(trial.width, decoded_run) + decoded_run;
  const QuantizedLayout layout = quantized_layout(format, rows, columns);
  std::vector<Tensor> bytes;
  for (int64_t index = 0; index < parts; ++index) {
    const Tensor values = at::randn({rows, columns}, trial.generator, at::kFloat);
    const bool is_fp8 = format.type == QuantType::fp8;
    const QuantizedMatrix part =
        is_fp8 ? empty_quantized(layout, at::kCPU) : quantize(values, format, at::kCPU);
    if (is_fp8) {
      QuantizedFields(part).codes.copy_(values.flatten().to(at::kFloat8_e4m3fn).view(at::kByte));
      QuantizedFields(part).scales.uniform_(0.5, 2, trial.generator);
    }
    bytes.push_back(part.bytes);
  }
  return {layout, at::cat(bytes).to(trial.device)};
}

/// A linear layer that writes to a slice, and the two products of three experts with two parts each.
template <QuantType type, bool is_nested = false>
Results try_quantized_products(const RandomInputs& trial) {
  const QuantizedMatrix weight = random_quantized(trial, {type, is_nested}, 1, fp8_tile + 3);
  const int64_t tokens = std::min<int64_t>(trial.tokens, 70);
  const Tensor input = trial.values({tokens, weight.layout.columns});
  const Tensor wider = trial.values({tokens, weight.rows() + 16});
  linear(trial.backend, input, weight, trial.values({weight.rows()}), wider.narrow(1, 8, weight.rows()));

  constexpr int64_t experts = 3;
  const QuantizedMatrix stack = random_quantized(trial, {type, is_nested}, 2 * experts, 11);
  const ExpertGroups groups = group_by_expert(trial.integers(0, experts).narrow(0, 0, tokens), experts);
  const Tensor output = trial.values({tokens, stack.rows() / experts});
  const Tensor input_gradient = trial.values(input.sizes());
  grouped_matmul(trial.backend, output, {stack, /*is_transposed=*/false}, groups, input_gradient);
  grouped_matmul(trial.backend, input, {stack, /*is_transposed=*/true}, groups, output);
  return {dequantize(trial.backend, weight, trial.dtype), wider, output, input_gradient};
}

template <bool has_bias, int weight_offset = 0>
Results try_norm(const RandomInputs& trial) {
  const Norm norm{trial.values({trial.width}), has_bias ? trial.values({trial.width}) : Tensor(), 1e-5F,
                  weight_offset};
  const Tensor residual = trial.floats({trial.tokens, trial.width}) + 1;
  const Tensor output_gradient = trial.values(residual.sizes());
  const NormOutput added = add_norm(trial.backend, residual, trial.values(residual.sizes()), norm);
  const NormGradients gradients{trial.floats({trial.width}),
                                has_bias ? trial.floats({trial.width}) : Tensor()};
  return {added.sum,
          added.normed,
          add_norm(trial.backend, residual, {}, norm).normed,
          add_norm_backward(trial.backend, output_gradient, trial.floats(residual.sizes()), added.sum, norm,
                            gradients),
          add_norm_backward(trial.backend, output_gradient, {}, residual, norm, {}),
          gradients.weight,
          has_bias ? gradients.bias : residual};
}

template <Activation activation>
Results try_activation(const RandomInputs& trial) {
  const Tensor input = trial.values({trial.tokens, 2 * trial.width}) * 4;
  const Tensor output = activate(trial.backend, activation, input);
  const Tensor gradient = trial.values(output.sizes());
  const Tensor overwritten = gradient.clone();
  return {output, activate_backward(trial.backend, activation, gradient, input),
          activate_backward(trial.backend, activation, overwritten, input, overwritten), overwritten};
}

LayerCache random_cache(const RandomInputs& trial, int64_t pages) {
  const std::array shape{pages, trial.heads.num_kv_heads, page_tokens, trial.heads.head_dim};
  return {trial.values(shape), trial.values(shape)};
}

/// A partial rotation turns about two thirds of each head.
Tensor random_rotation(const RandomInputs& trial, bool is_partial) {
  const int64_t pairs = trial.heads.head_dim / 2;
  const Tensor angles = trial.floats({trial.tokens, is_partial ? pairs - pairs / 3 : pairs});
  return at::cat({angles.cos(), angles.sin()}, 1);
}

template <bool is_partial>
Results try_rope(const RandomInputs& trial) {
  const Tensor rotation = random_rotation(trial, is_partial);
  const Tensor qkv = trial.values({trial.tokens, trial.heads.qkv_width()});
  const Tensor gradient = trial.values(qkv.sizes());
  const int64_t pages = trial.tokens / page_tokens + 2;
  const LayerCache cache = random_cache(trial, pages);
  const auto slots = [&] { return trial.shuffled(pages * page_tokens).narrow(0, 0, trial.tokens); };
  rope_and_store(trial.backend, gradient, trial.heads, {}, cache, slots());
  rope_and_store(trial.backend, qkv, trial.heads, rotation, cache, slots());
  rope_backward(trial.backend, gradient, trial.heads, rotation);
  return {qkv, gradient, cache.keys, cache.values};
}

Results try_qk_norm(const RandomInputs& trial) {
  const AttentionShape heads = trial.heads;
  const Tensor rotation = random_rotation(trial, /*is_partial=*/false);
  const QkNorm norm{{trial.values({heads.head_dim}), {}, 1e-5F},
                    {trial.values({heads.head_dim}), {}, 0.1F, /*weight_offset=*/1}};
  const Tensor qkv = trial.values({trial.tokens, heads.qkv_width()});
  const int64_t pages = trial.tokens / page_tokens + 2;
  const LayerCache cache = random_cache(trial, pages);
  const Tensor slots = trial.shuffled(pages * page_tokens).narrow(0, 0, trial.tokens);
  const Tensor unnormed = qk_norm_rope_and_store(trial.backend, qkv, heads, norm, rotation, cache, slots);

  const Tensor gradient = trial.values(qkv.sizes());
  const Tensor frozen_gradient = gradient.clone();
  const QkNormGradients gradients{trial.floats({heads.head_dim}), trial.floats({heads.head_dim})};
  qk_norm_rope_backward(trial.backend, gradient, unnormed, heads, norm, rotation, gradients);
  qk_norm_rope_backward(trial.backend, frozen_gradient, unnormed, heads, norm, {}, {});
  return {qkv, unnormed, cache.keys, cache.values, gradient, frozen_gradient, gradients.query, gradients.key};
}

/// A prefix with two prompts, the first of which has two completions; then a sequence by itself.
std::vector<Segment> branching_segments(int64_t tokens) {
  if (tokens == 0) return {};
  if (tokens < 8) return {{.length = tokens}};
  const int64_t unit = tokens / 8;
  return {{0, unit, -1, 0},           {unit, 2 * unit, 0, unit},
          {3 * unit, 1, 1, 3 * unit}, {3 * unit + 1, 3 * unit - 1, 1, 3 * unit},
          {6 * unit, unit, 0, unit},  {7 * unit, tokens - 7 * unit, -1, 0}};
}

AttentionShape with_other_scale(AttentionShape heads) {
  heads.scale = 0.7 * heads.score_scale();
  return heads;
}

Results try_attention(const RandomInputs& trial) {
  const Layout layout = make_layout(trial.backend, branching_segments(trial.tokens), trial.device);
  const Tensor qkv = trial.values({trial.tokens, trial.heads.qkv_width()});
  const Tensor output_gradient = trial.values({trial.tokens, trial.heads.query_width()});
  Results results;
  for (const int64_t window : {int64_t{0}, trial.tokens / 5 + 1}) {
    const AttentionShape heads = window == 0 ? trial.heads : with_other_scale(trial.heads);
    const AttentionOutput attended = attention(trial.backend, qkv, heads, layout, window);
    results.insert(results.end(), {attended.output, attended.log_sum_exp,
                                   attention_backward(trial.backend, output_gradient, qkv, attended, heads,
                                                      layout, window)});
  }
  return results;
}

/// Each group of four sequences shares a prompt's pages, and each sequence's own pages follow those.
Results paged_attention_results(const RandomInputs& trial, int64_t listed_pages) {
  const Tensor rows = at::arange(trial.tokens, at::device(trial.device).dtype(at::kLong));
  const Tensor group_starts = rows - rows % 4;
  const Tensor prompts = trial.integers(1, (listed_pages - 2) * page_tokens).index({group_starts});
  const Tensor own = trial.shuffled(trial.tokens * listed_pages).view({trial.tokens, listed_pages});
  const Tensor in_prompt = at::arange(listed_pages, rows.options()) * page_tokens < prompts.unsqueeze(1);
  const PageTable table{at::where(in_prompt, own.index({group_starts}), own), prompts,
                        prompts + trial.integers(0, 2 * page_tokens)};
  const LayerCache cache = random_cache(trial, own.numel() + 1);
  const Tensor qkv = trial.values({trial.tokens, trial.heads.qkv_width()});
  const AttentionOutput all = paged_attention(trial.backend, qkv, trial.heads, cache, table, 0);
  const AttentionOutput recent =
      paged_attention(trial.backend, qkv, with_other_scale(trial.heads), cache, table, 19);
  return {all.output, all.log_sum_exp, recent.output, recent.log_sum_exp};
}

Results try_paged_attention(const RandomInputs& trial) {
  Results results = paged_attention_results(trial, 5);
  // CUDA splits a few long sequences among blocks, and merges the splits in another kernel.
  RandomInputs few = trial;
  few.tokens = std::min<int64_t>(trial.tokens, 2);
  for (const Tensor& result : paged_attention_results(few, 34)) results.push_back(result);
  return results;
}

Results try_causal_conv(const RandomInputs& trial) {
  Results results;
  for (const int64_t taps : {2, max_conv_taps}) {
    const ConvIndex index = index_conv(branching_segments(trial.tokens), taps, trial.device);
    const Tensor input = trial.values({trial.tokens, trial.width + 3});
    const Tensor weight = trial.values({trial.width, taps});
    const Tensor input_gradient = trial.values(input.sizes());
    const Tensor weight_gradient = trial.floats(weight.sizes());
    causal_conv_backward(trial.backend, trial.values({trial.tokens, trial.width}), input, weight, index,
                         input_gradient, weight_gradient);
    results.insert(results.end(), {causal_conv(trial.backend, input, weight, index.sources), input_gradient,
                                   weight_gradient.to(trial.dtype)});
  }
  return results;
}

/// Some heads forget at once, and some hardly at all.
DeltaInputs random_delta_inputs(const RandomInputs& trial, DeltaShape shape, int64_t tokens) {
  const Tensor rates = at::logspace(-3, 1, shape.value_heads, 10, at::device(trial.device));
  return {trial.values({tokens, shape.qkv_width()}), -trial.floats({tokens, shape.value_heads}).abs() * rates,
          trial.floats({tokens, shape.value_heads}).sigmoid()};
}

DeltaShape delta_shape(const RandomInputs& trial) {
  return {trial.heads.num_kv_heads, trial.heads.num_heads, trial.heads.head_dim,
          std::min<int64_t>(trial.width, max_delta_dim)};
}

/// With few heads there are more tokens, so that some segments have several chunks.
Results try_delta_rule(const RandomInputs& trial) {
  const DeltaShape shape = delta_shape(trial);
  const int64_t tokens = trial.tokens * (shape.value_heads < 4 ? 6 : 1);
  const DeltaLayout layout = make_delta_layout(branching_segments(tokens), trial.device);
  const DeltaInputs inputs = random_delta_inputs(trial, shape, tokens);
  const DeltaOutput result = delta_rule(trial.backend, inputs, shape, layout, /*returns_states=*/true);
  const DeltaInputs gradients =
      delta_rule_backward(trial.backend, trial.values(result.output.sizes()), inputs, shape, layout);
  return {result.output, result.final_states.to(trial.dtype), gradients.qkv,
          gradients.log_decay.to(trial.dtype), gradients.beta.to(trial.dtype)};
}

Results try_delta_step(const RandomInputs& trial) {
  const DeltaShape shape = delta_shape(trial);
  const int64_t rows = std::min<int64_t>(trial.tokens, 5);
  const Tensor states = trial.floats({rows + 2, shape.state_size()});
  const Tensor slots = trial.shuffled(rows + 2).narrow(0, 0, rows);
  return {delta_rule_step(trial.backend, random_delta_inputs(trial, shape, rows), shape, states, slots),
          states};
}

Results try_head(const RandomInputs& trial) {
  const HeadInputs inputs{.hidden = trial.values({trial.tokens, trial.width}) * (2 / std::sqrt(trial.width)),
                          .weight = trial.values({trial.vocabulary, trial.width}),
                          .targets = trial.integers(0, trial.vocabulary),
                          .temperature = 0.7F,
                          .chunk_tokens = trial.tokens * 2 / 3 + 1};
  const Tensor factors = trial.floats({2, trial.tokens});
  const Tensor weight_gradient = trial.floats(inputs.weight.sizes()) * 0.01;
  const auto gradients = [&](int64_t first, const TokenScores& scores) {
    const Tensor part = factors.narrow(1, first, scores.log_probs.size(0));
    return ScoreGradients{part[0], first == 0 ? part[1] : Tensor()};
  };
  const HeadBackward backward = head_backward(trial.backend, inputs, gradients, weight_gradient);
  const TokenScores scores = head_scores(trial.backend, inputs);
  return {scores.log_probs,          scores.entropy,           scores.is_argmax,
          backward.scores.log_probs, backward.hidden_gradient, weight_gradient};
}

Results try_sampler(const RandomInputs& trial) {
  const int64_t rows = std::min<int64_t>(trial.tokens, 33);
  // Logits that were rounded to bfloat16 have many ties.
  const SamplerInputs inputs{.logits = trial.values({rows, trial.vocabulary}).to(at::kFloat) * 3,
                             .keys = trial.integers(INT64_MIN, INT64_MAX).narrow(0, 0, rows),
                             .positions = trial.integers(0, 1000).narrow(0, 0, rows),
                             .seen = trial.floats({rows, trial.vocabulary}) > 0};
  Results results;
  for (const SamplingParams& rule : {SamplingParams{},
                                     {.temperature = 0, .repetition_penalty = 1.5F},
                                     {.temperature = 4, .top_k = 5},
                                     {.top_p = 0.6F},
                                     {.min_p = 0.2F},
                                     {2, 20, 0.8F, 0.05F, 1.25F}}) {
    const SamplerOutput sampled = sample(trial.backend, inputs, rule);
    results.insert(results.end(), {sampled.tokens, sampled.log_probs});
  }
  return results;
}

Results try_adamw(const RandomInputs& trial) {
  const int64_t length = trial.tokens * trial.width;
  const bool has_copy = trial.dtype != at::kFloat;
  const AdamBuffers buffers{trial.floats({length}),
                            has_copy ? trial.values({length}) : Tensor(),
                            trial.floats({length}),
                            {trial.floats({length})},
                            {trial.floats({length}).abs()}};
  const Tensor squares = sum_of_squares(trial.backend, buffers.gradient);
  adamw(trial.backend, buffers,
        {.learning_rate = 0.5, .epsilon = 0.01, .weight_decay = 0.1, .gradient_scale = 0.7, .number = 3});
  return {squares,          buffers.master,       has_copy ? buffers.compute : buffers.master,
          buffers.gradient, buffers.first.values, buffers.second.values};
}

/// The gradients, scales and betas make every product in the moments exact, so all back ends must choose the
/// same codes. In bfloat16 the weights are rounded at random.
Results try_8bit_adamw(const RandomInputs& trial) {
  const int64_t length = trial.tokens * trial.width;
  const auto moment = [&](bool is_signed) {
    return Moment{
        at::randint(256, {length}, trial.generator, at::kByte).to(trial.device),
        at::full({divide_up(length, moment_block)}, 0.5, at::device(trial.device).dtype(at::kFloat)),
        dynamic_map(is_signed).to(trial.device)};
  };
  const Tensor gradient = trial.floats({length}).pow(5).to(at::kBFloat16).to(at::kFloat);
  const AdamBuffers buffers{trial.dtype == at::kBFloat16 ? trial.values({length}) : trial.floats({length}),
                            {},
                            gradient,
                            moment(/*is_signed=*/true),
                            moment(/*is_signed=*/false)};
  adamw(trial.backend, buffers,
        {.learning_rate = 0.01,
         .beta1 = 0.75,
         .beta2 = 0.5,
         .epsilon = 0.01,
         .rounding_key = 5,
         .first_element = 512});
  return {buffers.master,       gradient, buffers.first.values, buffers.first.scales, buffers.second.values,
          buffers.second.scales};
}

Results try_dropout(const RandomInputs& trial) {
  const Tensor keys = trial.integers(INT64_MIN, INT64_MAX);
  return {dropout(trial.backend, trial.values({trial.tokens, trial.width}), keys, 5, 0.3F)};
}

}  // namespace

std::span<const TrialOperator> trial_operators() {
  static constexpr auto operators = std::to_array<TrialOperator>({
      {"matrix products", try_products},
      {"LoRA expand", try_lora_expand},
      {"grouped matrix products", try_grouped_products},
      {"NF4 products", try_quantized_products<QuantType::nf4, true>},
      {"FP4 products", try_quantized_products<QuantType::fp4>},
      {"FP8 products", try_quantized_products<QuantType::fp8>},
      {"RMSNorm", try_norm<false>},
      {"RMSNorm with an offset", try_norm<false, 1>},
      {"LayerNorm", try_norm<true>},
      {"SwiGLU", try_activation<Activation::swiglu>},
      {"GeGLU", try_activation<Activation::geglu>},
      {"GELU", try_activation<Activation::gelu_tanh>},
      {"RoPE and cache write", try_rope<false>},
      {"partial RoPE", try_rope<true>},
      {"QK norm with RoPE", try_qk_norm},
      {"attention", try_attention},
      {"paged attention", try_paged_attention},
      {"causal convolution", try_causal_conv},
      {"chunked delta rule", try_delta_rule},
      {"recurrent delta rule", try_delta_step},
      {"head", try_head},
      {"sampler", try_sampler},
      {"AdamW", try_adamw},
      {"8-bit AdamW", try_8bit_adamw},
      {"dropout", try_dropout},
  });
  return operators;
}

double relative_error(const Tensor& actual, const Tensor& expected) {
  if (actual.sizes() != expected.sizes() || actual.dtype() != expected.dtype()) return INFINITY;
  const Tensor found = actual.cpu();
  const Tensor wanted = expected.cpu();
  if (at::equal(found, wanted)) return 0;
  if (!wanted.is_floating_point()) return INFINITY;
  const Tensor wide = wanted.to(at::kFloat);
  const auto error = ((found - wide).abs().max() / wide.abs().max()).item<float>();
  return std::isnan(error) ? INFINITY : error;
}

}  // namespace burnish::ops
