#include "burnish/algo/experience.h"

namespace burnish {
namespace {

template <typename Read>
Tensor of_each(const std::vector<Completion>& completions, Read read) {
  std::vector<float> values(completions.size());
  std::transform(completions.begin(), completions.end(), values.begin(), read);
  return to_tensor(values);
}

}  // namespace

Ragged Experience::layout() const {
  return outputs_by_sequence(sequences);
}

Tensor Experience::sampled_log_probs() const {
  std::vector<float> flat;
  for (int64_t episode = 0; episode < size(); ++episode) {
    std::copy_n(completions[episode].log_probs.begin(), sequences[episode].outputs.size(),
                std::back_inserter(flat));
  }
  return layout().pad(to_tensor(flat));
}

Tensor Experience::lengths() const {
  return of_each(completions, [](const Completion& completion) { return completion.tokens.size(); });
}

Tensor Experience::stopped() const {
  return of_each(completions, [](const Completion& completion) { return completion.stopped; }).to(at::kBool);
}

void Experience::append_groups(const Experience& other, const std::vector<int64_t>& chosen) {
  group = other.group;
  std::vector<int64_t> episodes;
  for (const int64_t index : chosen) {
    for (int64_t episode = index * group; episode < (index + 1) * group; ++episode) {
      episodes.push_back(episode);
      sequences.push_back(other.sequences[episode]);
      completions.push_back(other.completions[episode]);
      rows.push_back(other.rows[episode]);
      places.push_back(other.places[episode]);
    }
  }
  const Tensor added = other.rewards.index_select(0, to_tensor(episodes));
  rewards = rewards.defined() ? at::cat({rewards, added}) : added;
}

std::vector<int64_t> preferred_first(const Tensor& is_preferred, int64_t count) {
  return to_vector<int64_t>(
      is_preferred.to(at::kFloat).argsort(/*stable=*/true, 0, /*descending=*/true).narrow(0, 0, count));
}

Metrics Experience::length_metrics() const {
  Metrics metrics{{"completions/clipped_ratio", 1 - mean_of(stopped())}};
  const auto describe = [&](const char* name, const Tensor& values) {
    const Tensor some = values.numel() > 0 ? values : values.new_zeros({1});
    metrics[fmt::format("completions/mean_{}", name)] = mean_of(some);
    metrics[fmt::format("completions/min_{}", name)] = number(some.min());
    metrics[fmt::format("completions/max_{}", name)] = number(some.max());
  };
  describe("length", lengths());
  describe("terminated_length", lengths().masked_select(stopped()));
  for (const Sequence& sequence : sequences)
    metrics["num_tokens"] += static_cast<double>(sequence.tokens.size());
  return metrics;
}

}  // namespace burnish
