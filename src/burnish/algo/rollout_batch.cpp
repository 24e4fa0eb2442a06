#include "burnish/algo/rollout_batch.h"

namespace burnish {
namespace {

template <typename Read>
Tensor for_each_episode(const std::vector<Episode>& episodes, Read read) {
  std::vector<float> values(episodes.size());
  std::transform(episodes.begin(), episodes.end(), values.begin(), read);
  return to_tensor(values);
}

/// Saves or loads a 1 for each token that is trained on, and a 0 for each other. A checkpoint of version 1
/// has the prompts' lengths instead.
std::vector<int16_t> serialize_mask(const Archive& archive, const std::vector<Sequence>& sequences,
                                    const std::vector<int64_t>& lengths) {
  std::vector<int16_t> mask;
  Tensor prompt_lengths;
  archive.tensor("prompt_lengths", prompt_lengths);
  if (prompt_lengths.defined()) {
    auto length = lengths.begin();
    for (const int64_t prompt_length : to_vector<int64_t>(prompt_lengths)) {
      mask.insert(mask.end(), prompt_length, 0);
      mask.insert(mask.end(), *length++ - prompt_length, 1);
    }
    return mask;
  }
  for (const Sequence& sequence : sequences) {
    const size_t start = mask.size();
    mask.resize(start + sequence.tokens.size());
    for (const int32_t position : sequence.outputs) mask[start + position + 1] = 1;
  }
  archive.numbers("mask", mask);
  return mask;
}

}  // namespace

Tensor RolloutBatch::sampled_log_probs() const {
  std::vector<float> flat;
  for (int64_t index = 0; index < size(); ++index) {
    std::copy_n(episodes[index].log_probs.begin(), sequences[index].outputs.size(), std::back_inserter(flat));
  }
  return padded(to_tensor(flat));
}

Tensor RolloutBatch::lengths() const {
  return for_each_episode(episodes, [](const Episode& episode) { return episode.completion_length(); });
}

Tensor RolloutBatch::stopped() const {
  return for_each_episode(episodes, [](const Episode& episode) { return episode.stopped; }).to(at::kBool);
}

void RolloutBatch::append_groups(const RolloutBatch& other, const Tensor& is_preferred, int64_t count) {
  group_size = other.group_size;
  temperature = other.temperature;
  const Tensor chosen =
      is_preferred.to(at::kFloat).argsort(/*stable=*/true, 0, /*descending=*/true).narrow(0, 0, count);
  std::vector<int64_t> indices;
  for (const int64_t chosen_group : to_vector<int64_t>(chosen)) {
    for (int64_t index = chosen_group * group_size; index < (chosen_group + 1) * group_size; ++index) {
      indices.push_back(index);
      episodes.push_back(other.episodes[index]);
      sequences.push_back(other.sequences[index]);
      dataset_rows.push_back(other.dataset_rows[index]);
      scored_indices.push_back(other.scored_indices[index]);
    }
  }
  const Tensor added = other.rewards.index_select(0, to_tensor(indices));
  rewards = rewards.defined() ? at::cat({rewards, added}) : added;
}

Metrics RolloutBatch::length_metrics() const {
  Metrics result{{"completions/clipped_ratio", 1 - mean_of(stopped())}};
  const auto describe = [&](const char* name, const Tensor& values) {
    const Tensor some = values.numel() > 0 ? values : values.new_zeros({1});
    result[fmt::format("completions/mean_{}", name)] = mean_of(some);
    result[fmt::format("completions/min_{}", name)] = number(some.min());
    result[fmt::format("completions/max_{}", name)] = number(some.max());
  };
  const Tensor sampled = for_each_episode(episodes, std::mem_fn(&Episode::sampled_length));
  describe("length", sampled);
  describe("terminated_length", sampled.masked_select(stopped()));
  for (const Episode& episode : episodes)
    result["num_tokens"] += static_cast<double>(episode.prompt_length + episode.sampled_length());
  return result;
}

void RolloutBatch::serialize(const Archive& archive) {
  std::vector<int64_t> lengths;
  std::vector<int64_t> images;
  std::vector<int64_t> pick_counts;
  std::vector<Tensor> picks;
  Tokens tokens;
  for (const Sequence& sequence : sequences) {
    lengths.push_back(std::ssize(sequence.tokens));
    images.push_back(sequence.images);
    if (sequence.expert_picks.defined())
      pick_counts.push_back(picks.emplace_back(sequence.expert_picks).size(0));
    tokens.insert(tokens.end(), sequence.tokens.begin(), sequence.tokens.end());
  }
  archive.numbers("lengths", lengths);
  archive.numbers("tokens", tokens);
  const std::vector<int16_t> mask = serialize_mask(archive, sequences, lengths);
  archive.tensor("advantages", loss_inputs.advantages);
  archive.tensor("old_log_probs", loss_inputs.old_log_probs);
  archive.tensor("reference_log_probs", loss_inputs.reference_log_probs);
  if (!archive.is_loading() || archive.has("temperature")) archive.value("temperature", temperature);
  const bool has_images = std::ranges::any_of(images, [](int64_t id) { return id != 0; });
  if (archive.is_loading() ? archive.has("images") : has_images) archive.value("images", images);
  Tensor all_picks = picks.empty() ? Tensor() : at::cat(picks);
  archive.tensor("expert_picks", all_picks);
  if (all_picks.defined()) archive.numbers("expert_pick_counts", pick_counts);
  if (!archive.is_loading()) return;

  *this = {.temperature = temperature, .is_on_policy = false, .loss_inputs = loss_inputs};
  picks = all_picks.defined() ? all_picks.split_with_sizes(pick_counts) : std::vector<Tensor>(lengths.size());
  require(mask.size() == tokens.size(), "its rollout's mask does not match its tokens");
  for (int64_t index = 0, start = 0; index < std::ssize(lengths); start += lengths[index++]) {
    sequences.push_back({.tokens = {tokens.begin() + start, tokens.begin() + start + lengths[index]}});
    for (int32_t position = 1; position < lengths[index]; ++position) {
      if (mask[start + position] != 0) sequences.back().outputs.push_back(position - 1);
    }
    if (archive.has("images")) sequences.back().images = images.at(index);
    sequences.back().expert_picks = picks.at(index);
  }
}

}  // namespace burnish
