#pragma once

#include <functional>
#include <span>
#include <vector>

#include "burnish/core/random.h"
#include "burnish/ops/sampler.h"
#include "burnish/program/executor.h"
#include "burnish/program/sequence.h"

namespace burnish {

/// What the prompts' pass and all decode steps of one rollout share.
struct Decoding {
  const Model& model;
  ops::SamplingRule rule;
  std::vector<ops::LayerCache> cache;
  Meter& meter;
  Tape* tape = nullptr;

  Program program(int64_t micro_batch = 0) const;
};

/// An uninitialised cache of `pages` for each of this rank's layers.
std::vector<ops::LayerCache> make_cache(const Model& model, int64_t pages);

/// A sequence, as the sampler and a decode step see it.
struct DecodeRow {
  std::span<const Token> prompt;
  std::span<const Token> completion;  ///< So far. Its last token is the next input.
  RandomKey key = 0;
  std::vector<int64_t> pages;
  int64_t tape_row = 0;  ///< Of that input. Later ones follow it.

  int64_t position() const { return std::ssize(prompt) + std::ssize(completion) - 1; }

  /// Where that input lies in the sequence's pages.
  int64_t entry() const;
};

/// The `pages` [padded_rows, width] of a page table.
Tensor page_table(std::span<const DecodeRow> rows, int64_t padded_rows, int64_t width, at::Device device);

/// Where in the cache each row's entry lies.
Tensor cache_slots(const Tensor& pages, const Tensor& entries);

/// The sampler's `seen` [rows, vocabulary], or nothing if the rule has no use for it.
Tensor seen_tokens(const Decoding& decoding, std::span<const DecodeRow> rows, int64_t padded_rows);

/// Decodes a fixed number of rows. Its state lies on the device and moves on by itself, so that a step, with
/// its head and sampler, is one CUDA graph, and several run between two reads by the host.
class DecodeStep {
 public:
  DecodeStep(const Decoding& decoding, int64_t rows, int64_t table_width, bool use_graph);
  DecodeStep(const DecodeStep&) = delete;
  DecodeStep& operator=(const DecodeStep&) = delete;

  int64_t rows() const { return pages_.size(0); }

  /// Samples `steps` tokens for each of `live`, into tensors [steps, rows()] on the device. Rows beyond
  /// `live` are padding, which writes to page 0 and to the tape's first `steps` rows, so `steps` is at most a
  /// page.
  ops::Sampled run(std::span<const DecodeRow> live, int64_t steps);

 private:
  /// The rows of `state_`. The first three count up by one each step.
  enum Field : int64_t { position, entry, tape_row, token, prompt_length, key, field_count };

  void load(std::span<const DecodeRow> live);
  void advance();
  Tensor sample_next(const Tensor& state);

  const Decoding& decoding_;
  Tensor state_;      ///< [field_count, rows] int64
  Tensor pages_;      ///< [rows, table width] int64
  Tensor seen_;       ///< [rows, vocabulary] bool, or absent.
  Tensor log_probs_;  ///< [rows]: of the tokens in `state_`.
  Program program_;
  Batch batch_;
  std::vector<Pass> passes_;
  std::function<void()> step_;
};

}  // namespace burnish
