#include "burnish/program/packing.h"

#include <numeric>
#include <utility>

namespace burnish {
namespace {

/// Lays out the trie of some sequences, depth first.
class TriePacker {
 public:
  TriePacker(std::span<const Sequence> sequences, Packed& packed) : sequences_(sequences), packed_(packed) {}

  /// Places the sequences `sorted`. Their first `depth` tokens are placed already, and end in the segment
  /// `prefix`.
  void place(std::span<const int64_t> sorted, int64_t depth, int64_t prefix) {
    const int64_t shared = common_prefix_length(sequences_[sorted.front()], sequences_[sorted.back()]);
    const bool is_alone = sorted.size() == 1;
    if (shared > depth && (is_alone || (shared - depth) * (std::ssize(sorted) - 1) >= min_shared_prefix)) {
      prefix = add_segment(sorted, {depth + sequences_[sorted.front()].cached, shared}, prefix);
      depth = shared;
    }
    if (is_alone) return;
    for (auto branch = sorted.begin(); branch != sorted.end();) {
      const auto diverges = [&](int64_t other) {
        return common_prefix_length(sequences_[*branch], sequences_[other]) == shared;
      };
      const auto end = std::find_if(branch + 1, sorted.end(), diverges);
      place({branch, end}, depth, prefix);
      branch = end;
    }
  }

 private:
  int64_t add_segment(std::span<const int64_t> members, Range positions, int64_t prefix) {
    packed_.segments.push_back({std::ssize(packed_.tokens), positions.size(), prefix, positions.first});
    for (int64_t position = positions.first; position < positions.end; ++position) {
      for (const int64_t member : members) packed_.rows[member].push_back(std::ssize(packed_.tokens));
      packed_.tokens.push_back(sequences_[members.front()].tokens[position]);
      packed_.positions.push_back(position);
    }
    return std::ssize(packed_.segments) - 1;
  }

  std::span<const Sequence> sequences_;
  Packed& packed_;
};

void require_below(int64_t vocabulary, int64_t token) {
  require(token >= 0 && token < vocabulary,
          "The token id {} is outside the model's vocabulary of {}. Use the model's own tokenizer.", token,
          vocabulary);
}

void check_tokens(const ModelConfig& config, const Packed& packed) {
  for (const int64_t token : packed.tokens) require_in_vocabulary(config, token);
  for (const int64_t token : packed.targets) require_below(config.vocabulary, token);
  if (config.learned_positions == 0 || packed.positions.empty()) return;
  const int64_t longest = *std::max_element(packed.positions.begin(), packed.positions.end()) + 1;
  require(longest <= config.learned_positions,
          "A sequence of {} tokens or more is longer than the model's {} positions. Lower max_length or "
          "max_prompt_length.",
          longest, config.learned_positions);
}

std::vector<int64_t> dropout_keys(const Packed& packed, RandomKey start) {
  std::vector<int64_t> keys(packed.tokens.size());
  for (const std::vector<int32_t>& rows : packed.rows) {
    RandomKey key = start;
    for (const int32_t row : rows) {
      key = derive_key(key, packed.tokens[row]);
      keys[row] = static_cast<int64_t>(key);
    }
  }
  return keys;
}

/// Marks the tokens of the sequences that are past LongRoPE's threshold, if the model has one.
Tensor long_tokens(const Model& model, std::span<const Sequence> sequences, const Packed& packed) {
  const int64_t threshold = model.config().long_rope_threshold();
  if (threshold == 0) return {};
  std::vector<int64_t> is_long(packed.tokens.size(), -1);
  for (size_t index = 0; index < sequences.size(); ++index) {
    const int64_t own = std::ssize(sequences[index].tokens) > threshold ? 1 : 0;
    for (const int32_t row : packed.rows[index]) {
      require(std::exchange(is_long[row], own) != 1 - own,
              "A long and a short sequence share a prefix. Call for_model before pack.");
    }
  }
  return to_tensor(is_long, model.device()) == 1;
}

}  // namespace

void require_in_vocabulary(const ModelConfig& config, int64_t token) {
  require_below(std::max(config.vocabulary, config.input_vocabulary), token);
}

Packed pack(std::span<const Sequence> sequences) {
  Packed packed;
  packed.rows.resize(sequences.size());
  std::vector<int64_t> order(sequences.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int64_t left, int64_t right) {
    const Sequence& one = sequences[left];
    const Sequence& other = sequences[right];
    if (one.prefix_group != other.prefix_group) return one.prefix_group < other.prefix_group;
    return std::lexicographical_compare(one.tokens.begin(), one.tokens.begin() + one.inputs(),
                                        other.tokens.begin(), other.tokens.begin() + other.inputs());
  });
  if (!order.empty()) TriePacker(sequences, packed).place(order, /*depth=*/0, /*prefix=*/-1);

  for (size_t index = 0; index < sequences.size(); ++index) {
    const Tokens& tokens = sequences[index].tokens;
    for (const int32_t position : sequences[index].outputs) {
      packed.output_rows.push_back(packed.rows[index][position - sequences[index].cached]);
      packed.targets.push_back(position + 1 < std::ssize(tokens) ? tokens[position + 1] : 0);
    }
  }
  return packed;
}

void for_module(std::span<Sequence> sequences, bool shares_prefixes) {
  const bool has_images = std::ranges::any_of(sequences, [](const Sequence& one) { return one.images != 0; });
  for (int32_t index = 0; index < std::ssize(sequences); ++index) {
    sequences[index].is_whole = true;
    sequences[index].prefix_group = shares_prefixes && !has_images ? 0 : index;
  }
}

bool restricts_packing(const Model& model) {
  return model.module() != nullptr || model.config().long_rope_threshold() > 0;
}

void for_model(std::span<Sequence> sequences, const Model& model) {
  if (model.module()) return for_module(sequences, model.module()->traits.shares_prefixes);
  if (const int64_t threshold = model.config().long_rope_threshold(); threshold > 0) {
    for (Sequence& sequence : sequences)
      sequence.prefix_group = std::ssize(sequence.tokens) > threshold ? 1 : 0;
  }
}

std::vector<HostSequence> host_sequences(std::span<const Sequence> sequences, const Packed& packed) {
  std::vector<HostSequence> all;
  for (const Sequence& sequence : sequences)
    all.push_back({sequence.tokens, sequence.outputs, packed.rows[all.size()], sequence.images});
  return all;
}

Batch make_batch(const Model& model, std::span<const Sequence> sequences, const Packed& packed,
                 std::optional<RandomKey> dropout) {
  check_tokens(model.config(), packed);
  const at::Device device = model.device();
  Batch batch{.tokens = to_tensor(packed.tokens, device),
              .positions = to_tensor(packed.positions, device),
              .layout = ops::make_layout(model.backend(), packed.segments, device),
              .output_rows = to_tensor(packed.output_rows, device)};
  batch.rotations = model.rotations(batch.positions, long_tokens(model, sequences, packed));
  if (const int64_t taps = model.config().conv_taps(); taps > 0) {
    batch.conv = ops::index_conv(packed.segments, taps, device);
    batch.delta = ops::make_delta_layout(packed.segments, device);
  }
  if (model.has_expert_picks()) batch.expert_picks = model.no_expert_picks(batch.tokens.numel());
  require(
      model.module() || std::ranges::count(sequences, 0, &Sequence::images) == std::ssize(sequences),
      "The data has images, but the model was loaded on the native path, because the earlier data had none. "
      "Set model_impl to transformers.");
  if (model.module())
    batch.for_module = {host_sequences(sequences, packed), /*is_training=*/dropout.has_value()};
  if (dropout && (model.has_dropout() || model.module()))
    batch.dropout_keys = to_tensor(dropout_keys(packed, *dropout), device);
  return batch;
}

void replay_routing(std::span<const Sequence> sequences, const Packed& packed, Batch& batch) {
  if (!batch.expert_picks.defined()) return;
  const int64_t width = batch.expert_picks.stride(0);
  std::vector<int16_t> picks(batch.expert_picks.numel(), -1);
  for (size_t index = 0; index < sequences.size(); ++index) {
    const Tensor& given = sequences[index].expert_picks;
    if (!given.defined()) continue;
    require(given.sizes().slice(1) == batch.expert_picks.sizes().slice(1),
            "The rollout's experts were picked by another model.");
    for (int64_t position = 0; position < std::min(given.size(0), std::ssize(packed.rows[index])); ++position)
      std::copy_n(given.const_data_ptr<int16_t>() + position * width, width,
                  picks.begin() + packed.rows[index][position] * width);
  }
  batch.expert_picks = to_tensor(picks, batch.tokens.device()).view_as(batch.expert_picks);
}

}  // namespace burnish
