#include "burnish/rollout/decode_step.h"

#include "burnish/core/numbers.h"
#include "burnish/ops/graph.h"
#include "burnish/program/flops.h"

namespace burnish {

Program Decoding::program(int64_t micro_batch) const {
  return generation_program(
      {.micro_batch = micro_batch, .blocks = model.block_count(), .taped_layers = tape ? tape->layers() : 0});
}

std::vector<ops::LayerCache> make_cache(const Model& model, int64_t pages) {
  const ops::Heads& heads = model.config().heads;
  const auto make = [&] {
    return at::empty({pages, heads.keys, ops::page_tokens, heads.width},
                     at::device(model.device()).dtype(model.weights().dtype()));
  };
  std::vector<ops::LayerCache> cache(model.config().layers);
  for (int64_t layer = 0; layer < std::ssize(cache); ++layer) {
    if (model.holds(1 + layer)) cache[layer] = {make(), make()};
  }
  return cache;
}

int64_t DecodeRow::entry() const {
  return round_up(std::ssize(prompt), ops::page_tokens) + std::ssize(completion) - 1;
}

Tensor page_table(std::span<const DecodeRow> rows, int64_t padded_rows, int64_t width, at::Device device) {
  std::vector<int64_t> pages(padded_rows * width, 0);
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    std::copy(rows[row].pages.begin(), rows[row].pages.end(), pages.begin() + row * width);
  }
  return to_tensor(pages, device).view({padded_rows, width});
}

Tensor cache_slots(const Tensor& pages, const Tensor& entries) {
  const Tensor page = pages.gather(1, entries.div(ops::page_tokens, "floor").unsqueeze(1)).squeeze(1);
  return entries.remainder(ops::page_tokens).add(page, ops::page_tokens);
}

Tensor seen_tokens(const Decoding& decoding, std::span<const DecodeRow> rows, int64_t padded_rows) {
  if (decoding.rule.repetition_penalty == 1) return {};
  const int64_t vocabulary = decoding.model.config().vocabulary;
  std::vector<int64_t> places;
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    for (const std::span<const Token> tokens : {rows[row].prompt, rows[row].completion}) {
      for (const Token token : tokens) places.push_back(row * vocabulary + token);
    }
  }
  const at::Device device = decoding.model.device();
  return at::zeros({padded_rows * vocabulary}, at::device(device).dtype(at::kBool))
      .index_fill_(0, to_tensor(places, device), true)
      .view({padded_rows, vocabulary});
}

DecodeStep::DecodeStep(const Decoding& decoding, int64_t rows, int64_t table_width, bool use_graph)
    : decoding_(decoding),
      state_(at::empty({field_count, rows}, at::device(decoding.model.device()).dtype(at::kLong))),
      pages_(state_.new_empty({rows, table_width})),
      seen_(seen_tokens(decoding, {}, rows)),
      log_probs_(state_.new_empty({rows}, at::kFloat)),
      program_(decoding.program()),
      batch_{.tokens = state_[token],
             .positions = state_[position],
             .tape_rows = state_[tape_row],
             .paging = Paging{.layers = decoding.cache,
                              .table = ops::PageTable{pages_, state_[prompt_length], state_[position]}}},
      step_([this] { advance(); }) {
  passes_.push_back({decoding.model,
                     {&batch_, 1},
                     [this](int64_t /*micro_batch*/, const Tensor& state) { return sample_next(state); },
                     decoding.tape});
  if (use_graph) step_ = ops::replayable(decoding.model.device(), step_);
}

void DecodeStep::load(std::span<const DecodeRow> live) {
  std::vector<int64_t> state(state_.numel(), 0);
  for (int64_t row = 0; row < std::ssize(live); ++row) {
    const DecodeRow& sequence = live[row];
    const auto set = [&](Field field, int64_t value) { state[field * rows() + row] = value; };
    set(position, sequence.position());
    set(entry, sequence.entry());
    set(tape_row, sequence.tape_row);
    set(token, sequence.completion.back());
    set(prompt_length, std::ssize(sequence.prompt));
    set(key, static_cast<int64_t>(sequence.key));
  }
  state_.copy_(to_tensor(state, state_.device()).view_as(state_));
  pages_.copy_(page_table(live, rows(), pages_.size(1), state_.device()));
  if (seen_.defined()) seen_.copy_(seen_tokens(decoding_, live, rows()));
}

void DecodeStep::advance() {
  batch_.paging->slots = cache_slots(pages_, state_[entry]);
  batch_.rotation = decoding_.model.rotation(batch_.positions);
  execute(program_, passes_);
  // In a graph these lie in its memory, which they would keep from being freed with it.
  batch_.paging->slots.reset();
  batch_.rotation.reset();
}

Tensor DecodeStep::sample_next(const Tensor& state) {
  const Model& model = decoding_.model;
  state_.narrow(0, position, token - position).add_(1);
  const ops::Sampled sampled =
      ops::sample(model.backend(),
                  {model.heads().logits(model.context(batch_), state), state_[key], state_[position], seen_},
                  decoding_.rule);
  state_[token].copy_(sampled.tokens);
  log_probs_.copy_(sampled.log_probs);
  if (seen_.defined()) seen_.scatter_(1, sampled.tokens.unsqueeze(1), true);
  return {};
}

ops::Sampled DecodeStep::run(std::span<const DecodeRow> live, int64_t steps) {
  load(live);
  ops::Sampled sampled{state_.new_empty({steps, rows()}), log_probs_.new_empty({steps, rows()})};
  for (int64_t step = 0; step < steps; ++step) {
    step_();
    sampled.tokens[step].copy_(state_[token]);
    sampled.log_probs[step].copy_(log_probs_);
  }
  decoding_.meter.count_flops(static_cast<double>(steps) * count_flops(program_, passes_));
  return sampled;
}

}  // namespace burnish
