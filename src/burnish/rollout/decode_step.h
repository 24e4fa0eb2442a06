#pragma once

#include <functional>
#include <span>
#include <vector>

#include "burnish/core/random.h"
#include "burnish/ops/sampler.h"
#include "burnish/program/executor.h"
#include "burnish/program/sequence.h"
#include "burnish/rollout/options.h"
#include "burnish/rollout/page_layout.h"

namespace burnish {

ops::SamplingParams sampling_params(const GenerationOptions& options);

/// What a session's prefills and decode steps share.
struct DecodeContext {
  const Model& model;
  ops::SamplingParams sampling;
  std::vector<ops::LayerCache> cache;
  Profiler& profiler;
  Tape* tape = nullptr;
  std::vector<RecurrentCache> states;
  bool records_picks = false;

  int64_t taped_layers() const { return tape ? tape->layers() : 0; }
};

/// One sequence in a prefill or a decode step.
struct DecodeRow {
  std::span<const Token> tokens;  ///< All of them so far. The last is the step's input.
  int64_t prefill_length = 0;
  RandomKey key = 0;
  PageLists pages;
  int64_t tape_row = 0;  ///< The input's row. Those of later inputs follow it.
  int64_t images = 0;
  int64_t state_slot = 0;

  int64_t position() const { return std::ssize(tokens) - 1; }

  /// A position's index in the sequence's pages. Its own tokens start on a new page after the prompt's.
  int64_t cache_index(int64_t position) const;
  int64_t cache_index() const { return cache_index(position()); }
};

/// The `pages` [groups, padded_rows, width] of a `Paging`'s table, from at least one row.
Tensor page_table(std::span<const DecodeRow> rows, int64_t padded_rows, int64_t width, at::Device device);

/// Maps each row's index in its pages to its slots [groups, rows] in the cache.
Tensor cache_slots(const Tensor& pages, const Tensor& cache_indices);

/// Tells a decode step's recurrent layers, if there are any, that its rows have these slots.
void set_state_slots(const Model& model, const Tensor& slots, Batch& batch);

/// The sampler's `seen` [padded_rows, vocabulary]. It is absent if there is no repetition penalty.
Tensor seen_tokens(const DecodeContext& context, std::span<const DecodeRow> rows, int64_t padded_rows);

/// Allocates tokens and log-probabilities [steps, rows] on the model's device.
ops::SamplerOutput empty_samples(const Model& model, int64_t steps, int64_t rows);

/// Copies one step's samples into some rows of such tensors.
void write_samples(const ops::SamplerOutput& all, int64_t step, Range rows,
                   const ops::SamplerOutput& sampled);

/// The results of some decode steps, on the device.
struct Decoded {
  ops::SamplerOutput sampled;  ///< [steps, rows]
  Tensor expert_picks;  ///< [steps * rows, layers, experts per token] for the inputs, if they are recorded.
};

/// Decodes a fixed number of rows. Its state is on the device and each step advances it. So a step, with its
/// head and sampler, is one CUDA graph, and several steps can run before the host reads their tokens.
class DecodeStep {
 public:
  DecodeStep(const DecodeContext& context, int64_t rows, int64_t table_width, bool use_graph);
  DecodeStep(const DecodeStep&) = delete;
  DecodeStep& operator=(const DecodeStep&) = delete;

  /// Samples `steps` tokens for each of `running`. The other rows are padding, which writes to page 0, to
  /// slot 0 and to the tape's first rows. So `steps` is at most a page.
  Decoded run(std::span<const DecodeRow> running, int64_t steps);

 private:
  /// The rows of `state_`. The first three go up by one in each step.
  enum Field : int64_t {
    position,
    cache_index,
    tape_row,
    token,
    prefill_length,
    key,
    state_slot,
    field_count
  };

  int64_t rows() const { return pages_.size(1); }
  void load(std::span<const DecodeRow> running);
  void advance();
  Tensor sample_next(const Tensor& hidden);

  const DecodeContext& context_;
  Tensor state_;      ///< [field_count, rows] int64
  Tensor pages_;      ///< [groups, rows, table width] int64
  Tensor seen_;       ///< [rows, vocabulary] bool, or absent.
  Tensor log_probs_;  ///< [rows]: of the tokens in `state_`.
  Program program_;
  Batch batch_;
  ProgramInputs inputs_;
  std::function<void()> step_;
};

}  // namespace burnish
