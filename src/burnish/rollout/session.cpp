#include "burnish/rollout/session.h"

#include <bit>
#include <numeric>

#include "burnish/program/planner.h"
#include "burnish/rollout/pipeline_decode.h"

namespace burnish {
namespace {

// Rows that pad a decode step write to the start of the tape.
constexpr int64_t padding_tape_rows = ops::page_tokens;

// A pipeline fills and drains once between two syncs. A sequence that stops in between wastes the other
// steps.
constexpr int64_t pipeline_steps_per_sync = 16;

}  // namespace

GenerationSession::GenerationSession(GenerationSetup setup,
                                     const std::vector<int64_t>& expected_prompt_lengths)
    : setup_(std::move(setup)),
      context_{
          .model = setup_.model, .sampling = sampling_params(setup_.options), .profiler = setup_.profiler},
      scheduler_(/*page_count=*/0, /*max_running=*/0),
      module_(setup_.model.module()) {
  require(!setup_.model.heads().is_classifier(), "A sequence classifier cannot generate text.");
  restart(expected_prompt_lengths);
}

GenerationSession::~GenerationSession() {
  if (module_) module_->clear_cache();
}

void GenerationSession::restart(const std::vector<int64_t>& expected_prompt_lengths) {
  const int64_t pages = page_count(expected_prompt_lengths);
  scheduler_ = Scheduler(pages, setup_.limits.live_sequences, PageLayout(setup_.model.cache_windows()));
  if (module_) module_->clear_cache();
  sequences_.clear();
  finished_.clear();
  has_failed_ = false;
  next_id_ = 0;
  next_tape_row_ = padding_tape_rows;

  // Prompts differ in length between rollouts, so a cache that is kept has some pages to spare.
  const int64_t kept_pages = pages <= cache_pages_ ? cache_pages_ : pages + pages / 8;
  is_worth_keeping_ = uses_graphs() && fits_beside_training(expected_prompt_lengths, kept_pages);
  const int64_t cache_pages = is_worth_keeping_ ? kept_pages : pages;
  const bool is_new_cache = cache_pages != cache_pages_;
  if (is_new_cache) {
    decode_steps_.clear();
    context_.cache.clear();
    cache_pages_ = 0;
  }
  // The tape is resized first, so that its old buffers are freed before the KV cache is allocated.
  reserve_tape(expected_prompt_lengths, pages);
  if (is_new_cache) context_.cache = setup_.model.make_cache(cache_pages);
  cache_pages_ = cache_pages;
}

std::vector<SequenceId> GenerationSession::add(const Tokens& prompt, const std::vector<RandomKey>& keys,
                                               int64_t images) {
  const int64_t length = std::ssize(prompt);
  require(length > 0, "A prompt has no tokens, so there is nothing to continue.");
  require(
      length < max_length(length),
      "A prompt of {} tokens leaves no room to answer in the model's {} positions. Set max_prompt_length.",
      length, setup_.model.config().learned_positions);
  check_tokens(prompt);
  std::vector<SequenceId> ids(keys.size());
  std::iota(ids.begin(), ids.end(), next_id_);
  if (!ids.empty()) scheduler_.add(length, cached_completion_tokens(), ids);
  for (const RandomKey key : keys) {
    sequences_[next_id_++] = {
        {.tokens = prompt, .prompt_length = length}, key, length, max_length(length), images};
  }
  return ids;
}

std::vector<SequenceId> GenerationSession::step() {
  require(!std::exchange(has_failed_, true),
          "A step of this generation session has failed. Start a new session.");
  prefill(scheduler_.schedule_prefills());
  scheduler_.schedule_decodes();
  decode();
  has_failed_ = false;
  return std::exchange(finished_, {});
}

bool GenerationSession::extend(SequenceId sequence, const Tokens& tokens) {
  require(!scheduler_.contains(sequence), "A sequence cannot be extended before its turn is finished.");
  check_tokens(tokens);
  const int64_t length = std::ssize(episode(sequence).tokens) + std::ssize(tokens);
  SequenceState& state = sequences_.at(sequence);
  if (length >= state.max_length) return false;
  scheduler_.add(length, state.max_length - length - 1, {sequence});
  Episode& episode = state.episode;
  episode.tokens.insert(episode.tokens.end(), tokens.begin(), tokens.end());
  episode.is_sampled.resize(episode.completion_length(), false);
  episode.stopped = false;
  state.prefill_length = length;
  return true;
}

const Episode& GenerationSession::episode(SequenceId sequence) const {
  require(sequences_.contains(sequence), "The session has no sequence {}. It was released, or never added.",
          sequence);
  return sequences_.at(sequence).episode;
}

Episode GenerationSession::release(SequenceId sequence) {
  Episode released = episode(sequence);
  if (scheduler_.contains(sequence)) scheduler_.finish(sequence);
  std::erase(finished_, sequence);
  sequences_.erase(sequence);
  released.tape_rows.resize(std::min(released.tape_rows.size(), released.tokens.size() - 1));
  return released;
}

void GenerationSession::check_tokens(const Tokens& tokens) const {
  for (const Token token : tokens) require_in_vocabulary(setup_.model.config(), token);
}

int64_t GenerationSession::max_length(int64_t prompt_length) const {
  const int64_t positions = setup_.model.config().learned_positions;
  const int64_t length = prompt_length + setup_.options.max_completion_length;
  return positions == 0 ? length : std::min(length, positions);
}

/// The length at which a sequence that now has `length` tokens stops decoding. Passing LongRoPE's threshold
/// changes all its keys and values, so there it is prefilled again.
int64_t GenerationSession::decoding_limit(int64_t length, int64_t max_length) const {
  const int64_t threshold = setup_.model.config().long_rope_threshold();
  return length <= threshold ? std::min(max_length, threshold + 1) : max_length;
}

/// A completion's last token is never an input, so the cache does not hold it.
int64_t GenerationSession::cached_completion_tokens() const {
  const int64_t positions = setup_.model.config().learned_positions;
  const int64_t tokens = setup_.options.max_completion_length - 1;
  return positions == 0 ? tokens : std::min(tokens, positions);
}

int64_t GenerationSession::page_count(const std::vector<int64_t>& prompt_lengths) const {
  const int64_t max_pages = setup_.limits.cache_bytes / setup_.model.page_bytes();
  if (prompt_lengths.empty()) return max_pages;
  return std::min(max_pages, Scheduler::pages_needed(prompt_lengths, setup_.options.num_generations,
                                                     setup_.limits.live_sequences, cached_completion_tokens(),
                                                     PageLayout(setup_.model.cache_windows())));
}

/// Decoding on a GPU is bound by kernel launches. MPS has no graphs, and a module may read from the device.
bool GenerationSession::uses_graphs() const {
  return setup_.options.cuda_graphs && setup_.limits.steps_per_sync > 1 && !setup_.model.device().is_mps() &&
         !setup_.mesh.is_pipeline() && !module_;
}

bool GenerationSession::fits_beside_training(const std::vector<int64_t>& prompt_lengths,
                                             int64_t pages) const {
  const Model& model = setup_.model;
  // Gathered weights are at another address in each rollout.
  if (prompt_lengths.empty() || model.weights().partition().needs_gather()) return false;
  const int64_t tokens =
      std::max(setup_.limits.micro_batch_tokens, max_length(std::ranges::max(prompt_lengths)));
  return pages * model.page_bytes() + tokens * model.layer_count() * model.max_layer_sizes().record_bytes <=
         setup_.limits.activation_bytes;
}

void GenerationSession::reserve_tape(const std::vector<int64_t>& prompt_lengths, int64_t pages) {
  if (setup_.tape == nullptr) return;
  const MemoryLimits& limits = setup_.limits;
  int64_t rows = padding_tape_rows;
  int64_t prompt_rows = 0;
  // Training gives other frequencies to a sequence that passes LongRoPE's threshold, so its tape would be
  // wrong.
  const int64_t threshold = setup_.model.config().long_rope_threshold();
  bool may_pass_threshold = false;
  int64_t prefill_rows = limits.micro_batch_tokens;
  for (const int64_t length : prompt_lengths) {
    rows += length + setup_.options.num_generations * std::max<int64_t>(max_length(length) - length - 1, 0);
    prompt_rows += length;
    may_pass_threshold = may_pass_threshold || (length <= threshold && max_length(length) > threshold);
    prefill_rows = std::max(prefill_rows, length);
  }
  // A micro-batch of prompts holds its records beside the tape until it stores them.
  prefill_rows = std::min(prefill_rows, prompt_rows);
  const int64_t free_bytes = limits.cache_bytes - pages * setup_.model.page_bytes();
  const int64_t bytes =
      may_pass_threshold ? 0 : std::min(limits.tape_bytes, free_bytes / (rows + prefill_rows) * rows);
  if (!setup_.tape->reserve(setup_.model, rows, bytes)) decode_steps_.clear();
  context_.tape = setup_.tape->layers() > 0 ? setup_.tape : nullptr;
}

/// Runs prompts through the model and into the cache, and samples the first token of each of their sequences.
void GenerationSession::prefill(PromptGroups groups) {
  if (groups.empty()) return;
  std::vector<Sequence> prompts;
  std::vector<SequenceId> sequences;
  std::vector<int64_t> offsets{0};
  for (const std::vector<SequenceId>& group : groups) {
    const Tokens& tokens = episode(group.front()).tokens;
    prompts.push_back({.tokens = tokens,
                       .outputs = {static_cast<int32_t>(tokens.size() - 1)},
                       .images = sequences_.at(group.front()).images});
    sequences.insert(sequences.end(), group.begin(), group.end());
    offsets.push_back(std::ssize(sequences));
  }
  for_model(prompts, setup_.model);
  const Mesh& mesh = setup_.mesh;
  std::vector<Range> parts = split_micro_batches(prompts, setup_.limits.micro_batch_tokens);
  if (std::ssize(parts) < mesh.pipeline.size()) parts = split_evenly(prompts, mesh.pipeline.size());
  std::erase_if(parts, [](Range part) { return part.size() == 0; });

  std::vector<Batch> batches;
  ops::SamplerOutput first_tokens;
  run_on_all_stages(mesh, [&] {
    for (const Range part : parts)
      batches.push_back(prefill_batch(part.of(groups), part.of(std::span(prompts))));
    first_tokens = empty_samples(setup_.model, /*steps=*/1, std::ssize(sequences));
  });

  const Model& model = setup_.model;
  const Readout readout = [&](int64_t index, const Tensor& state) {
    const Range part = parts[index];
    const Tensor logits = model.heads().logits(model.context(batches[index]), state);
    write_samples(first_tokens, /*step=*/0, {offsets[part.first], offsets[part.end]},
                  sample_first_tokens(part.of(groups), logits));
    return Tensor();
  };
  const auto run = [&] {
    execute(prefill_program(model, mesh, std::ssize(batches), context_.taped_layers()),
            {model, batches, readout, context_.tape, mesh.is_pipeline() ? &mesh : nullptr}, &setup_.profiler);
  };
  append_tokens(sequences, sample_on_last_stage(model, mesh, first_tokens, run));
}

Batch GenerationSession::prefill_batch(PromptGroups groups, std::span<const Sequence> prompts) {
  const Packed packed = pack(prompts);
  Batch batch = make_batch(setup_.model, prompts, packed);
  std::vector<int64_t> rows;
  for (const std::vector<int32_t>& own : packed.rows) rows.insert(rows.end(), own.begin(), own.end());
  std::vector<int64_t> slots(setup_.model.cache_windows().size() * rows.size());
  for (size_t index = 0, first = 0; index < groups.size(); first += packed.rows[index++].size()) {
    size_t start = first;
    for (const std::vector<int64_t>& pages : scheduler_.pages(groups[index].front())) {
      for (int64_t position = 0; position < std::ssize(packed.rows[index]); ++position)
        slots[start + position] =
            pages[position / ops::page_tokens] * ops::page_tokens + position % ops::page_tokens;
      start += rows.size();
    }
  }
  const at::Device device = setup_.model.device();
  batch.paging = {.cache = context_.cache,
                  .slots = to_tensor(slots, device).view({-1, std::ssize(rows)}),
                  .rows = to_tensor(rows, device)};
  if (context_.tape) batch.tape_rows = assign_tape_rows(groups, packed);
  return batch;
}

/// Gives tape rows to the packed prompts and to their longest completions, and returns the prompts' rows.
Tensor GenerationSession::assign_tape_rows(PromptGroups groups, const Packed& packed) {
  const int64_t first = std::exchange(next_tape_row_, next_tape_row_ + std::ssize(packed.tokens));
  for (size_t index = 0; index < groups.size(); ++index) {
    for (const SequenceId sequence : groups[index]) {
      SequenceState& state = sequences_.at(sequence);
      std::vector<int32_t>& rows = state.episode.tape_rows;
      rows.clear();
      for (const int32_t row : packed.rows[index]) rows.push_back(first + row);
      while (std::ssize(rows) < state.max_length - 1) rows.push_back(next_tape_row_++);
    }
  }
  if (next_tape_row_ > context_.tape->capacity()) {
    // There are more prompts or turns than expected. Training will run the forward pass itself.
    std::exchange(context_.tape, nullptr)->release();
    decode_steps_.clear();
  }
  return at::arange(first, first + std::ssize(packed.tokens),
                    at::device(setup_.model.device()).dtype(at::kLong));
}

/// `logits` has a row for each group.
ops::SamplerOutput GenerationSession::sample_first_tokens(PromptGroups groups, const Tensor& logits) const {
  std::vector<DecodeRow> rows;
  std::vector<int64_t> logit_rows;
  std::vector<int64_t> keys;
  std::vector<int64_t> positions;
  for (int64_t index = 0; index < std::ssize(groups); ++index) {
    for (const SequenceId sequence : groups[index]) {
      const DecodeRow& row = rows.emplace_back(decode_row(sequence));
      logit_rows.push_back(index);
      keys.push_back(static_cast<int64_t>(row.key));
      positions.push_back(std::ssize(row.tokens));
    }
  }
  const at::Device device = setup_.model.device();
  return ops::sample(setup_.model.backend(),
                     {.logits = logits.index_select(0, to_tensor(logit_rows, device)),
                      .keys = to_tensor(keys, device),
                      .positions = to_tensor(positions, device),
                      .seen = seen_tokens(context_, rows, std::ssize(rows))},
                     context_.sampling);
}

void GenerationSession::decode() {
  const int64_t steps_per_sync =
      setup_.mesh.is_pipeline() ? pipeline_steps_per_sync : setup_.limits.steps_per_sync;
  // A module needs each step's tokens on the host.
  int64_t steps = setup_.on_token || module_ ? 1 : std::min(steps_per_sync, ops::page_tokens);
  for (const SequenceId sequence : scheduler_.running()) {
    const int64_t length = std::ssize(episode(sequence).tokens);
    steps = std::min(steps, decoding_limit(length, sequences_.at(sequence).max_length) - length);
  }
  for (const SequenceId preempted : scheduler_.append_slots(steps)) {
    sequences_.at(preempted).prefill_length = std::ssize(episode(preempted).tokens);
    setup_.profiler.count("preemptions");
  }

  const std::vector<SequenceId> running = scheduler_.running();
  if (running.empty()) return;
  std::vector<DecodeRow> rows(running.size());
  std::ranges::transform(running, rows.begin(), [&](SequenceId sequence) { return decode_row(sequence); });
  if (setup_.mesh.is_pipeline())
    return append_tokens(running,
                         pipeline_decode(context_, setup_.mesh, rows, scheduler_.table_width(), steps));
  const Profiler::Span span = setup_.profiler.detail("decode");
  append_tokens(running, decode_step(std::ssize(rows)).run(rows, steps));
}

/// With graphs, the batch and the page table are padded to a few sizes, each of which is captured once.
DecodeStep& GenerationSession::decode_step(int64_t rows) {
  const auto padded = [&](int64_t size) {
    return uses_graphs() ? static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size))) : size;
  };
  const std::pair shape(padded(rows), padded(scheduler_.table_width()));
  if (!is_worth_keeping_ && !decode_steps_.contains(shape)) decode_steps_.clear();
  return decode_steps_.try_emplace(shape, context_, shape.first, shape.second, uses_graphs()).first->second;
}

DecodeRow GenerationSession::decode_row(SequenceId sequence) const {
  const SequenceState& state = sequences_.at(sequence);
  const Episode& episode = state.episode;
  return {.tokens = episode.tokens,
          .prefill_length = state.prefill_length,
          .key = state.key,
          .pages = scheduler_.pages(sequence),
          .tape_row = context_.tape ? episode.tape_rows[episode.tokens.size() - 1] : 0,
          .images = state.images};
}

/// Reads tokens [steps, rows] from the device. Those that follow a sequence's end are dropped.
void GenerationSession::append_tokens(const std::vector<SequenceId>& sequences,
                                      const ops::SamplerOutput& sampled) {
  const std::vector<Token> tokens = to_vector<Token>(sampled.tokens);
  const std::vector<float> log_probs = to_vector<float>(sampled.log_probs);
  const int64_t stride = sampled.tokens.size(1);
  for (int64_t row = 0; row < std::ssize(sequences); ++row) {
    for (int64_t index = row; index < std::ssize(tokens); index += stride) {
      if (!append_token(sequences[row], tokens[index], log_probs[index])) break;
    }
  }
  // With a callback there is one token for each row. It is called last, because it may release any sequence.
  for (size_t row = 0; setup_.on_token && row < sequences.size(); ++row) {
    if (sequences_.contains(sequences[row])) setup_.on_token(sequences[row], tokens[row]);
  }
}

/// Returns whether the sequence goes on decoding.
bool GenerationSession::append_token(SequenceId sequence, Token token, float log_prob) {
  SequenceState& state = sequences_.at(sequence);
  Episode& episode = state.episode;
  episode.tokens.push_back(token);
  episode.is_sampled.push_back(true);
  episode.log_probs.push_back(log_prob);
  episode.stopped = setup_.options.stop_token_ids.contains(token);

  const int64_t length = std::ssize(episode.tokens);
  if (!episode.stopped && length < decoding_limit(length - 1, state.max_length)) return true;
  scheduler_.finish(sequence);
  if (episode.stopped || length == state.max_length) {
    finished_.push_back(sequence);
  } else {
    scheduler_.add(length, state.max_length - length - 1, {sequence});
    state.prefill_length = length;
  }
  return false;
}

}  // namespace burnish
