#include "burnish/rollout/session.h"

#include <bit>
#include <numeric>

#include "burnish/ops/rows.h"
#include "burnish/program/planner.h"
#include "burnish/rollout/pipeline_decode.h"
#include "burnish/rollout/prefill_batch.h"

namespace burnish {
namespace {

// Rows that pad a decode step write to the start of the tape.
constexpr int64_t padding_tape_rows = ops::page_tokens;

// A pipeline fills and drains once between two syncs. A sequence that stops in between wastes the other
// steps.
constexpr int64_t pipeline_steps_per_sync = 16;

// Beside the running sequences, padding and one prompt need a recurrent state.
constexpr int64_t extra_state_slots = 2;

// Page tables up to this width are made for the longest possible sequence, so that fewer graphs are captured.
constexpr int64_t fixed_table_width = 256;

}  // namespace

GenerationSession::GenerationSession(GenerationSetup setup,
                                     const std::vector<int64_t>& expected_prompt_lengths,
                                     std::optional<int64_t> samples)
    : setup_(std::move(setup)),
      context_{.model = setup_.model,
               .sampling = sampling_params(setup_.options),
               .profiler = setup_.profiler,
               .records_picks = setup_.records_routing && setup_.model.has_expert_picks()},
      scheduler_(/*page_count=*/0, /*max_running=*/0),
      module_(setup_.model.module()) {
  require(!setup_.model.heads().is_classifier(), "A sequence classifier cannot generate text.");
  restart(expected_prompt_lengths, samples);
}

GenerationSession::~GenerationSession() {
  if (module_) module_->clear_cache();
}

void GenerationSession::restart(const std::vector<int64_t>& expected_prompt_lengths,
                                std::optional<int64_t> samples) {
  samples_ = samples.value_or(setup_.options.num_generations);
  const int64_t earlier_running = std::exchange(max_running_, running_limit(expected_prompt_lengths));
  const int64_t pages = page_count(expected_prompt_lengths);
  scheduler_ = Scheduler(pages, max_running_, PageLayout(setup_.model.cache_windows()));
  if (module_) module_->clear_cache();
  sequences_.clear();
  resumed_.clear();
  finished_.clear();
  has_failed_ = false;
  next_id_ = 0;
  next_tape_row_ = padding_tape_rows;

  // Prompts differ in length between rollouts, so a cache that is kept has some pages to spare.
  const int64_t kept_pages = pages <= cache_pages_ ? cache_pages_ : pages + pages / 8;
  is_worth_keeping_ = uses_graphs() && fits_beside_training(expected_prompt_lengths, kept_pages);
  const int64_t cache_pages = is_worth_keeping_ ? kept_pages : pages;
  const bool is_new_cache = cache_pages != cache_pages_ || max_running_ != earlier_running;
  if (is_new_cache) {
    decode_steps_.clear();
    context_.cache.clear();
    context_.states.clear();
    cache_pages_ = 0;
  }
  // The tape is resized first, so that its old buffers are freed before the KV cache is allocated.
  reserve_tape(expected_prompt_lengths, pages);
  if (is_new_cache) {
    context_.cache = setup_.model.make_cache(cache_pages);
    context_.states = setup_.model.make_states(max_running_ + extra_state_slots);
  }
  cache_pages_ = cache_pages;
}

std::vector<SequenceId> GenerationSession::add(const Tokens& prompt, const std::vector<RandomKey>& keys,
                                               int64_t images) {
  const int64_t length = std::ssize(prompt);
  require(length > 0, "A prompt has no tokens, so there is nothing to continue.");
  require(
      length < max_length(length),
      "A prompt of {} tokens leaves no room to answer in the model's {} positions. Set max_prompt_length.",
      length, max_positions());
  check_tokens(prompt);
  std::vector<SequenceId> ids(keys.size());
  std::iota(ids.begin(), ids.end(), next_id_);
  if (!ids.empty()) scheduler_.add(length, cached_completion_tokens(), ids);
  for (const RandomKey key : keys) {
    sequences_[next_id_++] = {
        {.tokens = prompt, .prompt_length = length}, key, length, max_length(length), images, length};
  }
  return ids;
}

std::vector<SequenceId> GenerationSession::step() {
  require(!std::exchange(has_failed_, true),
          "A step of this generation session has failed. Start a new session.");
  prefill(std::exchange(resumed_, {}), /*continues=*/true);
  prefill(scheduler_.schedule_prefills(), /*continues=*/false);
  copy_states(scheduler_.schedule_decodes());
  decode();
  has_failed_ = false;
  return std::exchange(finished_, {});
}

bool GenerationSession::extend(SequenceId sequence, const Tokens& tokens) {
  const bool is_paused = scheduler_.is_paused(sequence);
  require(is_paused || !scheduler_.contains(sequence),
          "A sequence cannot be extended before its turn is finished.");
  check_tokens(tokens);
  if (room(sequence) < std::max<int64_t>(std::ssize(tokens), 1)) return false;
  SequenceState& state = sequences_.at(sequence);
  Episode& episode = state.episode;
  const int64_t length = std::ssize(episode.tokens) + std::ssize(tokens);
  const int64_t threshold = setup_.model.config().long_rope_threshold();
  const bool can_continue = state.cached < length && (state.cached > threshold || length <= threshold);
  if (is_paused && (!can_continue || length == state.max_length)) scheduler_.finish(sequence);
  if (length == state.max_length) {
    finished_.push_back(sequence);
  } else if (is_paused && can_continue && scheduler_.resume(sequence, length - state.cached)) {
    resumed_.push_back({sequence});
  } else {
    requeue(sequence, length);
    if (state.cached > 0 && can_continue) setup_.profiler.count("preemptions");
  }
  episode.tokens.insert(episode.tokens.end(), tokens.begin(), tokens.end());
  episode.is_sampled.resize(episode.completion_length(), false);
  episode.stopped = state.has_ended = false;
  state.turn_start = length;
  return true;
}

std::span<const Token> GenerationSession::turn(SequenceId sequence) const {
  return std::span(episode(sequence).tokens).subspan(sequences_.at(sequence).turn_start);
}

int64_t GenerationSession::room(SequenceId sequence) const {
  const int64_t length = std::ssize(episode(sequence).tokens);
  return sequences_.at(sequence).max_length - length;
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
  std::erase(resumed_, std::vector{sequence});
  sequences_.erase(sequence);
  released.tape_rows.resize(std::min(std::ssize(released.tape_rows), inputs_of(std::ssize(released.tokens))));
  return released;
}

void GenerationSession::check_tokens(const Tokens& tokens) const {
  for (const Token token : tokens) require_in_vocabulary(setup_.model.config(), token);
}

/// 0 if there is no limit.
int64_t GenerationSession::max_positions() const {
  const int64_t learned = setup_.model.config().learned_positions;
  const int64_t given = setup_.options.max_model_len;
  return learned > 0 && given > 0 ? std::min(learned, given) : std::max(learned, given);
}

int64_t GenerationSession::max_length(int64_t prompt_length) const {
  const int64_t positions = max_positions();
  const int64_t length = prompt_length + setup_.options.max_completion_length;
  return positions == 0 ? length : std::min(length, positions);
}

/// The length at which a sequence that now has `length` tokens stops decoding. Passing LongRoPE's threshold
/// changes all its keys and values, so there it is prefilled again.
int64_t GenerationSession::decoding_limit(int64_t length, int64_t max_length) const {
  const int64_t threshold = setup_.model.config().long_rope_threshold();
  return length <= threshold ? std::min(max_length, threshold + 1) : max_length;
}

bool GenerationSession::runs_last_token() const {
  return context_.records_picks && setup_.model.routing().aux_loss_coef != 0;
}

int64_t GenerationSession::cached_completion_tokens() const {
  const int64_t positions = max_positions();
  const int64_t tokens = inputs_of(setup_.options.max_completion_length);
  return positions == 0 ? tokens : std::min(tokens, positions);
}

/// Recurrent states are allocated at the start, and get at most half of the cache's memory.
int64_t GenerationSession::running_limit(const std::vector<int64_t>& prompt_lengths) const {
  const MemoryLimits& limits = setup_.limits;
  const int64_t bytes = setup_.model.state_bytes();
  if (bytes == 0) return limits.live_sequences;
  const int64_t expected =
      prompt_lengths.empty() ? limits.live_sequences : std::ssize(prompt_lengths) * samples_;
  return std::max<int64_t>(
      std::min({limits.live_sequences, expected, limits.cache_bytes / 2 / bytes - extra_state_slots}), 1);
}

int64_t GenerationSession::state_bytes() const {
  return (max_running_ + extra_state_slots) * setup_.model.state_bytes();
}

int64_t GenerationSession::page_count(const std::vector<int64_t>& prompt_lengths) const {
  const int64_t max_pages =
      std::max<int64_t>(setup_.limits.cache_bytes - state_bytes(), 0) / setup_.model.page_bytes();
  if (prompt_lengths.empty()) return max_pages;
  return std::min(max_pages,
                  Scheduler::pages_needed(prompt_lengths, samples_, max_running_, cached_completion_tokens(),
                                          PageLayout(setup_.model.cache_windows())));
}

/// Whether the cache survives decoding past a turn's end. A recurrent state or a window's ring does not.
bool GenerationSession::can_rewind() const {
  return setup_.model.state_bytes() == 0 && std::ranges::max(setup_.model.cache_windows()) == 0;
}

/// Decoding on a GPU is bound by kernel launches. MPS has no graphs. A module may read from the device, as
/// the plain definition of the experts' products does.
bool GenerationSession::uses_graphs() const {
  const Model& model = setup_.model;
  const bool reads_device = module_ || (model.has_expert_picks() && model.backend() == ops::Backend::plain);
  return setup_.options.cuda_graphs && setup_.limits.steps_per_sync > 1 && !model.device().is_mps() &&
         !setup_.mesh.is_pipeline() && !reads_device;
}

bool GenerationSession::fits_beside_training(const std::vector<int64_t>& prompt_lengths,
                                             int64_t pages) const {
  const Model& model = setup_.model;
  // Gathered weights are at another address in each rollout.
  if (prompt_lengths.empty() || model.weights().partition().needs_gather()) return false;
  const int64_t tokens =
      std::max(setup_.limits.micro_batch_tokens, max_length(std::ranges::max(prompt_lengths)));
  return pages * model.page_bytes() + state_bytes() +
             tokens * model.layer_count() * model.max_layer_sizes().record_bytes <=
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
    rows += length + samples_ * std::max<int64_t>(inputs_of(max_length(length)) - length, 0);
    prompt_rows += length;
    may_pass_threshold = may_pass_threshold || (length <= threshold && max_length(length) > threshold);
    prefill_rows = std::max(prefill_rows, length);
  }
  // A micro-batch of prompts holds its records beside the tape until it stores them.
  prefill_rows = std::min(prefill_rows, prompt_rows);
  const int64_t free_bytes = limits.cache_bytes - pages * setup_.model.page_bytes() - state_bytes();
  const int64_t bytes =
      may_pass_threshold ? 0 : std::min(limits.tape_bytes, free_bytes / (rows + prefill_rows) * rows);
  if (!setup_.tape->reserve(setup_.model, rows, bytes)) decode_steps_.clear();
  context_.tape = setup_.tape->layers() > 0 ? setup_.tape : nullptr;
}

std::vector<Sequence> GenerationSession::prefill_inputs(PromptGroups groups, bool continues) const {
  std::vector<Sequence> prompts;
  for (const std::vector<SequenceId>& group : groups) {
    const SequenceState& state = sequences_.at(group.front());
    const Tokens& tokens = state.episode.tokens;
    prompts.push_back({.tokens = tokens,
                       .outputs = {static_cast<int32_t>(tokens.size() - 1)},
                       .expert_picks = continues ? Tensor() : state.episode.picks_tensor(setup_.model),
                       .images = state.images,
                       .cached = continues ? static_cast<int32_t>(state.cached) : 0});
  }
  for_model(prompts, setup_.model);
  for (int32_t index = 0; continues && index < std::ssize(prompts); ++index)
    prompts[index].prefix_group = index;
  return prompts;
}

/// Runs prompts through the model and into the cache, and samples the first token of each of their sequences.
/// If it `continues` sequences, it runs only the tokens that are not in the cache yet.
void GenerationSession::prefill(PromptGroups groups, bool continues) {
  if (groups.empty()) return;
  const std::vector<Sequence> prompts = prefill_inputs(groups, continues);
  std::vector<DecodeRow> rows;
  std::vector<SequenceId> sequences;
  std::vector<int64_t> offsets{0};
  for (const std::vector<SequenceId>& group : groups) {
    rows.push_back(decode_row(group.front()));
    sequences.insert(sequences.end(), group.begin(), group.end());
    offsets.push_back(std::ssize(sequences));
  }
  const Mesh& mesh = setup_.mesh;
  std::vector<Range> parts = split_micro_batches(prompts, setup_.limits.micro_batch_tokens);
  if (std::ssize(parts) < mesh.pipeline.size()) parts = split_evenly(prompts, mesh.pipeline.size());
  std::erase_if(parts, [](Range part) { return part.size() == 0; });

  std::vector<Packed> packed;
  std::vector<Batch> batches;
  ops::SamplerOutput first_tokens;
  run_on_all_stages(mesh, [&] {
    for (const Range part : parts) {
      const auto own = part.of(std::span(prompts));
      batches.push_back(
          prefill_batch(context_, own, part.of(std::span(rows)), packed.emplace_back(pack(own))));
      if (context_.tape) batches.back().tape_rows = assign_tape_rows(part.of(groups), packed.back());
    }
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
  const ops::SamplerOutput sampled = sample_on_last_stage(model, mesh, first_tokens, run);
  for (size_t index = 0; context_.records_picks && index < parts.size(); ++index)
    record_prefill_picks(parts[index].of(groups), packed[index], batches[index]);
  append_tokens(sequences, {sampled});
}

void GenerationSession::record_prefill_picks(PromptGroups groups, const Packed& packed, const Batch& batch) {
  const Tensor picks = batch.expert_picks.to(at::kCPU);
  for (size_t index = 0; index < groups.size(); ++index) {
    const std::vector<int16_t> own = to_vector<int16_t>(picks.index_select(0, to_tensor(packed.rows[index])));
    for (const SequenceId sequence : groups[index]) {
      Episode& episode = sequences_.at(sequence).episode;
      episode.expert_picks.resize(episode.tokens.size() * picks.stride(0) - own.size());
      episode.expert_picks.insert(episode.expert_picks.end(), own.begin(), own.end());
    }
  }
}

/// The samples of a prompt each continue from a copy of its recurrent states.
void GenerationSession::copy_states(const Scheduler::StateCopies& copies) const {
  if (copies.from.empty() || setup_.model.state_bytes() == 0) return;
  run_on_all_stages(setup_.mesh, [&] {
    const Tensor from = to_tensor(copies.from, setup_.model.device());
    const Tensor to = to_tensor(copies.to, setup_.model.device());
    for (const RecurrentCache& cache : context_.states) {
      if (!cache.states.defined()) continue;
      for (const Tensor& slots : {cache.conv_inputs.flatten(1), cache.states})
        ops::store_rows(slots.unsqueeze(0), to, {slots.index_select(0, from)});
    }
  });
}

/// Returns the tape's row for each packed token. A new sequence also gets rows for its longest completion,
/// and one that is prefilled again keeps its rows, except where it now shares a token with another.
Tensor GenerationSession::assign_tape_rows(PromptGroups groups, const Packed& packed) {
  std::vector<int64_t> assigned(packed.tokens.size(), -1);
  for (size_t index = 0; index < groups.size(); ++index) {
    for (const SequenceId sequence : groups[index]) {
      SequenceState& state = sequences_.at(sequence);
      std::vector<int32_t>& rows = state.episode.tape_rows;
      const bool is_new = rows.empty();
      if (is_new) rows.resize(state.episode.tokens.size());
      size_t position = state.episode.tokens.size() - packed.rows[index].size();
      for (const int32_t row : packed.rows[index]) {
        if (assigned[row] < 0) assigned[row] = is_new ? next_tape_row_++ : rows[position];
        rows[position++] = static_cast<int32_t>(assigned[row]);
      }
      while (std::ssize(rows) < inputs_of(state.max_length)) rows.push_back(next_tape_row_++);
    }
  }
  if (next_tape_row_ > context_.tape->capacity()) {
    // There are more prompts than expected. Training will run the forward pass itself.
    std::exchange(context_.tape, nullptr)->release();
    decode_steps_.clear();
  }
  return to_tensor(assigned, setup_.model.device());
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

/// How many decode steps run before the host reads their tokens.
int64_t GenerationSession::decode_steps() const {
  const int64_t steps_per_sync =
      setup_.mesh.is_pipeline() ? pipeline_steps_per_sync : setup_.limits.steps_per_sync;
  // A module needs each step's tokens on the host.
  if (setup_.on_token || module_) return 1;
  if (setup_.environment && setup_.environment->is_multi_turn() && !can_rewind()) return 1;
  int64_t steps = std::min(steps_per_sync, ops::page_tokens);
  for (const SequenceId sequence : scheduler_.running()) {
    const int64_t length = std::ssize(episode(sequence).tokens);
    steps =
        std::min(steps, inputs_of(decoding_limit(length, sequences_.at(sequence).max_length)) + 1 - length);
  }
  return steps;
}

void GenerationSession::decode() {
  const int64_t steps = decode_steps();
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
  append_tokens(running, decode_step(rows).run(rows, steps));
}

/// With graphs, the batch and the page table are padded to a few sizes, each of which is captured once.
DecodeStep& GenerationSession::decode_step(std::span<const DecodeRow> rows) {
  const auto padded = [&](int64_t size) {
    return uses_graphs() ? static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size))) : size;
  };
  size_t width = fixed_table_width;
  for (const DecodeRow& row : rows) width = std::max(width, std::bit_ceil(row.pages.front().size()));
  const std::pair shape(padded(std::ssize(rows)),
                        std::min(padded(scheduler_.table_width()), static_cast<int64_t>(width)));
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
          .tape_row = context_.tape && episode.tape_rows.size() >= episode.tokens.size()
                          ? episode.tape_rows[episode.tokens.size() - 1]
                          : 0,
          .images = state.images,
          .state_slot = scheduler_.state_slot(sequence)};
}

/// Reads tokens [steps, rows] from the device. Those that follow a sequence's end are dropped.
void GenerationSession::append_tokens(const std::vector<SequenceId>& sequences, const Decoded& decoded) {
  const ops::SamplerOutput& sampled = decoded.sampled;
  const int64_t width = decoded.expert_picks.defined() ? decoded.expert_picks.stride(0) : 0;
  const std::vector<int16_t> picks =
      width > 0 ? to_vector<int16_t>(decoded.expert_picks) : std::vector<int16_t>();
  const std::vector<Token> tokens = to_vector<Token>(sampled.tokens);
  const std::vector<float> log_probs = to_vector<float>(sampled.log_probs);
  const int64_t stride = sampled.tokens.size(1);
  for (int64_t row = 0; row < std::ssize(sequences); ++row) {
    for (int64_t index = row; index < std::ssize(tokens); index += stride) {
      std::copy_n(picks.begin() + index * width, width,
                  std::back_inserter(sequences_.at(sequences[row]).episode.expert_picks));
      if (!append_token(sequences[row], tokens[index], log_probs[index])) break;
    }
  }
  // With a callback there is one token for each row. It is called last, because it may release any sequence.
  for (size_t row = 0; setup_.on_token && row < sequences.size(); ++row) {
    if (sequences_.contains(sequences[row])) setup_.on_token(sequences[row], tokens[row]);
  }
}

/// Queues a sequence to be prefilled with its first `length` tokens.
void GenerationSession::requeue(SequenceId sequence, int64_t length) {
  SequenceState& state = sequences_.at(sequence);
  scheduler_.requeue(sequence, length, inputs_of(state.max_length) - length);
  state.prefill_length = length;
}

bool GenerationSession::has_stopped(SequenceId sequence) const {
  const std::span<const Token> tokens = turn(sequence);
  return setup_.options.stop_token_ids.contains(tokens.back()) ||
         (setup_.environment && setup_.environment->ends_turn(tokens));
}

/// Returns whether the sequence goes on decoding. What is sampled after its last token is dropped.
bool GenerationSession::append_token(SequenceId sequence, Token token, float log_prob) {
  SequenceState& state = sequences_.at(sequence);
  Episode& episode = state.episode;
  const int64_t length = std::ssize(episode.tokens) + 1;
  if (!state.has_ended) {
    episode.tokens.push_back(token);
    episode.is_sampled.push_back(true);
    episode.log_probs.push_back(log_prob);
    episode.stopped = has_stopped(sequence);
    state.has_ended = episode.stopped || length == state.max_length;
    if (state.has_ended ? runs_last_token() : length < decoding_limit(length - 1, state.max_length))
      return true;
  }
  if (state.has_ended && setup_.options.keep_episode_cache) {
    scheduler_.pause(sequence, length - 1, can_rewind());
  } else {
    scheduler_.finish(sequence);
  }
  state.cached = scheduler_.is_paused(sequence) ? length - 1 : 0;
  if (state.has_ended) {
    finished_.push_back(sequence);
  } else {
    requeue(sequence, length);
  }
  return false;
}

}  // namespace burnish
