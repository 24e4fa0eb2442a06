#include "burnish/rollout/decode_step.h"

#include "burnish/core/numbers.h"
#include "burnish/ops/graph.h"

namespace burnish {

void GenerationOptions::check() const {
  require_at_least("num_generations", num_generations, 1);
  require_at_least("max_completion_length", max_completion_length, 1);
  require_at_least("temperature", temperature, 0);
  require_between("top_p", top_p, 0, 1);
  require_between("min_p", min_p.value_or(0), 0, 1);
  require_positive("repetition_penalty", repetition_penalty);
}

ops::SamplingParams sampling_params(const GenerationOptions& options) {
  return {.temperature = static_cast<float>(options.temperature),
          .top_k = std::max<int64_t>(options.top_k, 0),
          .top_p = static_cast<float>(options.top_p),
          .min_p = static_cast<float>(options.min_p.value_or(0)),
          .repetition_penalty = static_cast<float>(options.repetition_penalty)};
}

int64_t DecodeRow::cache_index(int64_t position) const {
  if (position < prefill_length) return position;
  return round_up(prefill_length, ops::page_tokens) + position - prefill_length;
}

Tensor page_table(std::span<const DecodeRow> rows, int64_t padded_rows, int64_t width, at::Device device) {
  const int64_t groups = std::ssize(rows.front().pages);
  std::vector<int64_t> pages(groups * padded_rows * width, 0);
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    for (int64_t group = 0; group < groups; ++group)
      std::ranges::copy(rows[row].pages[group], pages.begin() + (group * padded_rows + row) * width);
  }
  return to_tensor(pages, device).view({groups, padded_rows, width});
}

Tensor cache_slots(const Tensor& pages, const Tensor& cache_indices) {
  const Tensor entries =
      cache_indices.div(ops::page_tokens, "floor").view({1, -1, 1}).expand({pages.size(0), -1, 1});
  return cache_indices.remainder(ops::page_tokens).add(pages.gather(2, entries).squeeze(2), ops::page_tokens);
}

void set_state_slots(const Model& model, const Tensor& slots, Batch& batch) {
  const int64_t taps = model.config().conv_taps();
  if (taps == 0 || !batch.paging) return;
  const Tensor window = batch.positions.unsqueeze(1) + at::arange(1 - taps, 1, slots.options());
  batch.conv.sources = window.remainder(taps).add_(slots.unsqueeze(1), taps).masked_fill_(window < 0, -1);
  batch.paging->state_slots = {.slots = slots, .conv_slots = batch.conv.sources.select(1, -1).contiguous()};
}

Tensor seen_tokens(const DecodeContext& context, std::span<const DecodeRow> rows, int64_t padded_rows) {
  if (context.sampling.repetition_penalty == 1) return {};
  const int64_t vocabulary = context.model.config().vocabulary;
  std::vector<int64_t> indices;
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    for (const Token token : rows[row].tokens) {
      if (token < vocabulary) indices.push_back(row * vocabulary + token);
    }
  }
  const at::Device device = context.model.device();
  return at::zeros({padded_rows * vocabulary}, at::device(device).dtype(at::kBool))
      .index_fill_(0, to_tensor(indices, device), true)
      .view({padded_rows, vocabulary});
}

ops::SamplerOutput empty_samples(const Model& model, int64_t steps, int64_t rows) {
  const auto options = at::device(model.device());
  return {at::empty({steps, rows}, options.dtype(at::kLong)),
          at::empty({steps, rows}, options.dtype(at::kFloat))};
}

void write_samples(const ops::SamplerOutput& all, int64_t step, Range rows,
                   const ops::SamplerOutput& sampled) {
  rows.of(all.tokens[step]).copy_(sampled.tokens);
  rows.of(all.log_probs[step]).copy_(sampled.log_probs);
}

DecodeStep::DecodeStep(const DecodeContext& context, int64_t rows, int64_t table_width, bool use_graph)
    : context_(context),
      state_(at::empty({field_count, rows}, at::device(context.model.device()).dtype(at::kLong))),
      pages_(state_.new_empty({std::ssize(context.model.cache_windows()), rows, table_width})),
      seen_(seen_tokens(context, {}, rows)),
      log_probs_(state_.new_empty({rows}, at::kFloat)),
      program_(generation_program(
          {.blocks = context.model.block_count(), .taped_layers = context.taped_layers()})),
      batch_{.tokens = state_[token],
             .positions = state_[position],
             .tape_rows = state_[tape_row],
             .paging = Paging{.cache = context.cache,
                              .table = ops::PageTable{pages_, state_[prefill_length], state_[position]},
                              .states = context.states},
             .expert_picks = context.records_picks ? context.model.no_expert_picks(rows) : Tensor()},
      inputs_{context.model,
              {&batch_, 1},
              [this](int64_t /*micro_batch*/, const Tensor& hidden) { return sample_next(hidden); },
              context.tape},
      step_([this] { advance(); }) {
  if (use_graph) step_ = ops::make_graphed_callable(context.model.device(), step_);
}

Decoded DecodeStep::run(std::span<const DecodeRow> running, int64_t steps) {
  load(running);
  Decoded decoded{empty_samples(context_.model, steps, rows()),
                  context_.records_picks ? context_.model.no_expert_picks(steps * rows()) : Tensor()};
  for (int64_t step = 0; step < steps; ++step) {
    step_();
    write_samples(decoded.sampled, step, {0, rows()}, {state_[token], log_probs_});
    if (context_.records_picks)
      decoded.expert_picks.narrow(0, step * rows(), rows()).copy_(batch_.expert_picks);
  }
  context_.profiler.count_flops(static_cast<double>(steps) * count_flops(program_, inputs_));
  return decoded;
}

void DecodeStep::load(std::span<const DecodeRow> running) {
  std::vector<int64_t> state(state_.numel(), 0);
  for (int64_t row = 0; row < std::ssize(running); ++row) {
    const DecodeRow& sequence = running[row];
    const auto set = [&](Field field, int64_t value) { state[field * rows() + row] = value; };
    set(position, sequence.position());
    set(cache_index, sequence.cache_index());
    set(tape_row, sequence.tape_row);
    set(token, sequence.tokens.back());
    set(prefill_length, sequence.prefill_length);
    set(state_slot, sequence.state_slot);
    set(key, static_cast<int64_t>(sequence.key));
  }
  if (context_.model.module()) {
    batch_.for_module.sequences.clear();
    for (const DecodeRow& row : running) {
      batch_.for_module.sequences.push_back({.tokens = {row.tokens.begin(), row.tokens.end()},
                                             .outputs = {static_cast<int32_t>(row.position())},
                                             .images = row.images});
    }
  }
  state_.copy_(to_tensor(state, state_.device()).view_as(state_));
  pages_.copy_(page_table(running, rows(), pages_.size(2), state_.device()));
  if (seen_.defined()) seen_.copy_(seen_tokens(context_, running, rows()));
}

void DecodeStep::advance() {
  batch_.paging->slots = cache_slots(pages_, state_[cache_index]);
  batch_.rotations = context_.model.rotations(batch_.positions);
  set_state_slots(context_.model, state_[state_slot], batch_);
  if (context_.records_picks) batch_.expert_picks.fill_(-1);
  execute(program_, inputs_);
  // During a capture these are allocated from the graph's memory pool, which could not be freed while they
  // live.
  batch_.paging->slots.reset();
  batch_.paging->state_slots = {};
  batch_.conv = {};
  batch_.rotations.clear();
}

Tensor DecodeStep::sample_next(const Tensor& hidden) {
  const Model& model = context_.model;
  state_.narrow(0, position, token - position).add_(1);
  const ops::SamplerOutput sampled =
      ops::sample(model.backend(),
                  {model.heads().logits(model.context(batch_), hidden), state_[key], state_[position], seen_},
                  context_.sampling);
  state_[token].copy_(sampled.tokens);
  log_probs_.copy_(sampled.log_probs);
  if (seen_.defined()) seen_.scatter_(1, sampled.tokens.unsqueeze(1), true);
  return {};
}

}  // namespace burnish
