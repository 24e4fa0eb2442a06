#pragma once

#include <functional>
#include <map>

#include "burnish/program/limits.h"
#include "burnish/program/packing.h"
#include "burnish/rollout/decode_step.h"
#include "burnish/rollout/environment.h"
#include "burnish/rollout/options.h"
#include "burnish/rollout/scheduler.h"

namespace burnish {

/// What generation runs with. It refers to all of these, which must outlive it.
struct GenerationSetup {
  const Model& model;
  const GenerationOptions& options;
  const MemoryLimits& limits;
  Profiler& profiler;
  Tape* tape = nullptr;  ///< To be filled with the activations. A pipeline cannot fill one.
  Mesh mesh;
  std::function<void(SequenceId, Token)> on_token;  ///< Called with each token. It may release sequences.
  /// Whether episodes get their `expert_picks`. With a balance loss, which counts every token, a turn's last
  /// token then goes through the model too.
  bool records_routing = false;
  Environment* environment = nullptr;
  /// Whether each step waits for all replies of the environment, so that their timing changes no bit.
  bool is_deterministic = false;
};

/// Generates on one replica with continuous batching. It owns the KV cache and the CUDA graphs of its
/// decode steps. The weights must be unsharded and must not change while it has sequences. All stages of a
/// pipeline make the same calls.
///
/// A sequence goes through `add`, then `step` until its turn is finished, then `extend` for another turn or
/// `release`. Its tokens depend only on its key and the tokens before them, not on the rest of the batch.
class GenerationSession {
 public:
  /// The cache and the tape are sized for prompts of these lengths, each with `num_generations` samples
  /// unless `samples` is given. With none, the cache takes all the memory that the limits give it. If the
  /// tape overflows, it is released.
  explicit GenerationSession(GenerationSetup setup, const std::vector<int64_t>& expected_prompt_lengths = {},
                             std::optional<int64_t> samples = {});
  GenerationSession(const GenerationSession&) = delete;
  GenerationSession& operator=(const GenerationSession&) = delete;
  ~GenerationSession();

  /// Starts afresh, as a new session would, but keeps the cache and the CUDA graphs if they still serve.
  /// Results do not depend on what it kept.
  void restart(const std::vector<int64_t>& expected_prompt_lengths, std::optional<int64_t> samples = {});

  /// Whether it has graphs to keep for the next rollout, and training has room beside its cache.
  bool is_worth_keeping() const { return is_worth_keeping_; }

  /// Adds a sequence for each random key, and returns their ids, which count up from 0. They share one
  /// prefill of the prompt and its pages.
  std::vector<SequenceId> add(const Tokens& prompt, const std::vector<RandomKey>& keys, int64_t images = 0);

  bool has_unfinished() const { return !scheduler_.empty() || !finished_.empty(); }

  /// Whether the next step has sequences to decode without starting others.
  bool is_decoding() const { return !scheduler_.running().empty(); }

  /// Prefills the prompts that fit, and decodes at least one token of each running sequence. Returns the
  /// sequences whose turn finished, at a stop or at the length limit. They keep their pages until they are
  /// released, or others need them. If it throws, the cache may be incomplete, so the session refuses further
  /// steps.
  std::vector<SequenceId> step();

  /// Inserts tokens after a finished turn and starts another. It prefills only those tokens, or the whole
  /// episode if that has lost its pages. Inserted tokens count towards `max_completion_length`. If they
  /// exceed the `room`, it changes nothing and returns false. If they fill it, the turn is finished at once.
  bool extend(SequenceId sequence, const Tokens& tokens);

  const Episode& episode(SequenceId sequence) const;

  /// The tokens that have been sampled in the present turn.
  std::span<const Token> turn(SequenceId sequence) const;

  /// How many more tokens the sequence may have.
  int64_t room(SequenceId sequence) const;

  /// Removes a sequence, finished or not, and returns its episode.
  Episode release(SequenceId sequence);

 private:
  struct SequenceState {
    Episode episode;
    RandomKey key = 0;
    int64_t prefill_length = 0;  ///< The tokens that the scheduler holds as its prompt.
    int64_t max_length = 0;      ///< Of the prompt and the completion together.
    int64_t images = 0;
    int64_t turn_start = 0;
    int64_t cached = 0;      ///< The tokens that were in the cache when it was last paused.
    bool has_ended = false;  ///< Whether the turn has its last token.
  };

  /// For each prompt of a prefill, the sequences that share it.
  using PromptGroups = std::span<const std::vector<SequenceId>>;

  void check_tokens(const Tokens& tokens) const;
  int64_t max_positions() const;
  int64_t max_length(int64_t prompt_length) const;
  int64_t decoding_limit(int64_t length, int64_t max_length) const;
  bool runs_last_token() const;
  int64_t inputs_of(int64_t length) const { return runs_last_token() ? length : length - 1; }
  int64_t cached_completion_tokens() const;
  int64_t running_limit(const std::vector<int64_t>& prompt_lengths) const;
  int64_t state_bytes() const;
  int64_t page_count(const std::vector<int64_t>& prompt_lengths) const;
  bool can_rewind() const;
  bool uses_graphs() const;
  bool fits_beside_training(const std::vector<int64_t>& prompt_lengths, int64_t pages) const;
  void reserve_tape(const std::vector<int64_t>& prompt_lengths, int64_t pages);

  void prefill(PromptGroups groups, bool continues);
  std::vector<Sequence> prefill_inputs(PromptGroups groups, bool continues) const;
  void record_prefill_picks(PromptGroups groups, const Packed& packed, const Batch& batch);
  void copy_states(const Scheduler::StateCopies& copies) const;
  Tensor assign_tape_rows(PromptGroups groups, const Packed& packed);
  ops::SamplerOutput sample_first_tokens(PromptGroups groups, const Tensor& logits) const;
  int64_t decode_steps() const;
  void decode();
  DecodeStep& decode_step(std::span<const DecodeRow> rows);

  DecodeRow decode_row(SequenceId sequence) const;
  void append_tokens(const std::vector<SequenceId>& sequences, const Decoded& decoded);
  void requeue(SequenceId sequence, int64_t length);
  bool has_stopped(SequenceId sequence) const;
  bool append_token(SequenceId sequence, Token token, float log_prob);

  GenerationSetup setup_;
  DecodeContext context_;
  Scheduler scheduler_;
  int64_t samples_ = 1;
  int64_t max_running_ = 0;
  int64_t cache_pages_ = 0;
  bool is_worth_keeping_ = false;
  Module* module_;  ///< A kept session may outlive its model, but a module's session is never kept.
  std::map<std::pair<int64_t, int64_t>, DecodeStep> decode_steps_;  ///< By the shape of their page table.
  std::map<SequenceId, SequenceState> sequences_;
  std::vector<std::vector<SequenceId>> resumed_;  ///< Each is a group of one.
  std::vector<SequenceId> finished_;
  bool has_failed_ = false;
  SequenceId next_id_ = 0;
  int64_t next_tape_row_ = 0;
};

}  // namespace burnish
