#include "burnish/rollout/prefill_batch.h"

#include <unordered_set>

namespace burnish {
namespace {

int64_t slot_of(const DecodeRow& row, size_t group, int64_t position) {
  const int64_t index = row.cache_index(position);
  return row.pages[group][index / ops::page_tokens] * ops::page_tokens + index % ops::page_tokens;
}

/// [groups, new tokens]. Where a window's ring would get several tokens in a slot, the older go to page 0.
Tensor new_slots(const Model& model, std::span<const Sequence> prompts, std::span<const DecodeRow> rows) {
  const std::vector<int64_t>& windows = model.cache_windows();
  std::vector<int64_t> slots;
  for (size_t group = 0; group < windows.size(); ++group) {
    for (size_t index = 0; index < rows.size(); ++index) {
      const int64_t first = std::ssize(slots);
      for (int64_t position = prompts[index].cached; position <= rows[index].position(); ++position)
        slots.push_back(slot_of(rows[index], group, position));
      std::unordered_set<int64_t> taken;
      for (int64_t at = std::ssize(slots) - 1; windows[group] > 0 && at >= first; --at) {
        if (!taken.insert(slots[at]).second) slots[at] = 0;
      }
    }
  }
  return to_tensor(slots, model.device()).view({std::ssize(windows), -1});
}

/// [groups, cached tokens]. A token that has left a window is not stored, so the latest stands in for it.
Tensor past_slots(const Model& model, std::span<const Sequence> prompts, std::span<const DecodeRow> rows) {
  const std::vector<int64_t>& windows = model.cache_windows();
  std::vector<int64_t> slots;
  for (size_t group = 0; group < windows.size(); ++group) {
    for (size_t index = 0; index < rows.size(); ++index) {
      const int64_t cached = prompts[index].cached;
      for (int64_t position = 0; position < cached; ++position) {
        const bool is_visible = windows[group] == 0 || cached - position < windows[group];
        slots.push_back(slot_of(rows[index], group, is_visible ? position : cached - 1));
      }
    }
  }
  return to_tensor(slots, model.device()).view({std::ssize(windows), -1});
}

/// Each prompt's last token ends a segment, whose final state is the prompt's.
StateSlots prefill_state_slots(const Model& model, std::span<const DecodeRow> rows, const Packed& packed) {
  const int64_t taps = model.config().conv_taps();
  std::vector<int64_t> slots;
  std::vector<int64_t> conv_slots;
  std::vector<int64_t> conv_rows;
  std::vector<int64_t> segments;
  for (size_t index = 0; index < rows.size(); ++index) {
    const std::span own(packed.rows[index]);
    slots.push_back(rows[index].state_slot);
    for (const int32_t row : own.last(std::min(std::ssize(own), taps))) {
      conv_slots.push_back(slots.back() * taps + packed.positions[row] % taps);
      conv_rows.push_back(row);
    }
    const auto after = std::ranges::upper_bound(packed.segments, own.back(), {}, &ops::Segment::start);
    segments.push_back(after - packed.segments.begin() - 1);
  }
  const at::Device device = model.device();
  return {to_tensor(slots, device), to_tensor(conv_slots, device), to_tensor(conv_rows, device),
          to_tensor(segments, device)};
}

/// [tokens, taps]: the convolution reads new tokens from the batch, and earlier ones from its cache.
Tensor continued_conv_sources(const Model& model, std::span<const DecodeRow> rows, const Packed& packed) {
  const int64_t taps = model.config().conv_taps();
  std::vector<int64_t> sources;
  for (size_t index = 0; index < rows.size(); ++index) {
    const ops::Segment& segment = packed.segments[index];
    const int64_t cache_start = std::ssize(packed.tokens) + rows[index].state_slot * taps;
    for (int64_t offset = 0; offset < segment.length; ++offset) {
      for (int64_t read = offset + 1 - taps; read <= offset; ++read) {
        const int64_t position = segment.position + read;
        const int64_t in_cache = position < 0 ? -1 : cache_start + position % taps;
        sources.push_back(read >= 0 ? segment.start + read : in_cache);
      }
    }
  }
  return to_tensor(sources, model.device()).view({-1, taps});
}

}  // namespace

Batch prefill_batch(const DecodeContext& context, std::span<const Sequence> prompts,
                    std::span<const DecodeRow> rows, const Packed& packed) {
  const Model& model = context.model;
  const bool continues = prompts.front().cached > 0;
  const bool is_recurrent = model.config().conv_taps() > 0;
  Batch batch = make_batch(model, prompts, packed);
  // A sequence that is prefilled again keeps the experts that its tokens were sampled with.
  if (context.records_picks) replay_routing(prompts, packed, batch);
  std::vector<int64_t> stored;
  for (const std::vector<int32_t>& own : packed.rows) stored.insert(stored.end(), own.begin(), own.end());
  batch.paging = {.cache = context.cache,
                  .slots = new_slots(model, prompts, rows),
                  .rows = to_tensor(stored, model.device()),
                  .states = context.states,
                  .state_slots = is_recurrent ? prefill_state_slots(model, rows, packed) : StateSlots(),
                  .past_slots = continues ? past_slots(model, prompts, rows) : Tensor()};
  if (continues && is_recurrent) batch.conv = {continued_conv_sources(model, rows, packed)};
  return batch;
}

}  // namespace burnish
