#include "burnish/algo/collector.h"

#include "burnish/algo/advantages.h"

namespace burnish {
namespace {

Tensor weighted_sum(const Tensor& rewards, const Tensor& weights) {
  return (rewards * weights).nansum(1).masked_fill(rewards.isnan().all(1), NAN);
}

}  // namespace

Collector::Collector(const Model& policy, const RlOptions& options, bool fills_tape)
    : policy_(policy),
      options_(options),
      // Generation has no dropout, so its activations are not those that training with dropout needs.
      fills_tape_(fills_tape && options.reuse_rollout_activations && !policy.has_dropout() &&
                  policy.stages().size() == 1),
      names_(options.reward_names) {
  require(!names_.empty(), "An RL trainer needs at least one reward function.");
  std::vector<float> weights = options.reward_weights.value_or(std::vector<float>(names_.size(), 1));
  if (options.overlong_buffer_len > 0) {
    names_.emplace_back("overlong_penalty");
    weights.push_back(1);
  }
  weights_ = to_tensor(weights);
}

Experience Collector::roll_out(const Occasion& occasion, const GenerationOptions& generation, RandomKey key,
                               Tape* tape) const {
  const Meter::Span phase = occasion.runner.meter().phase("generate");
  std::vector<Tokens> prompts(occasion.prompts.size());
  std::transform(occasion.prompts.begin(), occasion.prompts.end(), prompts.begin(),
                 [](const Example& example) { return example.sequences.at(0).tokens; });
  Experience experience{.group = generation.num_generations, .tape = tape};
  Runner& runner = occasion.runner;
  runner.retrying([&] {
    experience.completions =
        generate({policy_, generation, runner.limits(), runner.meter(), key, tape, runner.mesh()}, prompts);
  });
  for (int64_t episode = 0; episode < std::ssize(experience.completions); ++episode) {
    Completion& completion = experience.completions[episode];
    Sequence& sequence =
        experience.sequences.emplace_back(continued(prompts[episode / experience.group], completion.tokens));
    sequence.tape_rows = std::move(completion.tape_rows);
    sequence.tape_holder = completion.replica;
    if (options_.mask_truncated_completions && !completion.stopped) sequence.outputs.clear();
    experience.rows.push_back(occasion.prompts[episode / experience.group].row);
    experience.places.push_back(episode);
  }
  return experience;
}

Experience Collector::sample(const Occasion& occasion) {
  if (occasion.mode() == Mode::learn) {
    const RandomKey key = derive_key(purpose_key(options_.seed, Purpose::sampling), rollouts_++);
    return roll_out(occasion, options_.generation, key, fills_tape_ ? &occasion.runner.tape() : nullptr);
  }
  // Every evaluation draws the same noise, so what differs between two is the model.
  GenerationOptions generation = options_.generation;
  generation.num_generations = options_.num_generations_eval.value_or(generation.num_generations);
  const RandomKey key =
      derive_key(purpose_key(options_.seed, Purpose::evaluation), occasion.prompts.front().row);
  return roll_out(occasion, generation, key, nullptr);
}

Experience Collector::decode_greedily(const Occasion& occasion) const {
  GenerationOptions generation = options_.generation;
  generation.num_generations = 1;
  generation.temperature = 0;
  return roll_out(occasion, generation, 0, nullptr);
}

void Collector::judge(const Occasion& occasion, Experience& experience) const {
  const Meter::Span phase = occasion.runner.meter().phase("reward");
  std::vector<Tokens> completions(experience.completions.size());
  std::transform(experience.completions.begin(), experience.completions.end(), completions.begin(),
                 [](const Completion& completion) { return completion.tokens; });
  std::vector<float> flat;
  for (const std::vector<float>& row : occasion.dataset.rewards(experience.rows, completions)) {
    flat.insert(flat.end(), row.begin(), row.end());
  }
  const int64_t functions = std::ssize(options_.reward_names);
  require(std::ssize(flat) == experience.size() * functions,
          "{} functions gave {} rewards for {} completions.", functions, flat.size(), experience.size());
  experience.rewards = to_tensor(flat).view({-1, functions});

  const int64_t buffer = options_.overlong_buffer_len;
  if (buffer == 0) return;
  const Tensor room = options_.generation.max_completion_length - buffer - experience.lengths();
  const Tensor penalty = (options_.overlong_penalty_factor * room / buffer).clamp_max(0);
  experience.rewards = at::cat(
      {experience.rewards, penalty.masked_fill(experience.rewards.isnan().all(1), NAN).unsqueeze(1)}, 1);
}

Tensor Collector::total(const Experience& experience) const {
  return weighted_sum(experience.rewards, weights_);
}

Tensor Collector::task_reward(const Experience& experience) const {
  const int64_t functions = std::ssize(options_.reward_names);
  return weighted_sum(experience.rewards.narrow(1, 0, functions), weights_.narrow(0, 0, functions));
}

Metrics Collector::metrics(const Experience& experience) const {
  Metrics metrics = experience.length_metrics();
  for (int64_t function = 0; function < std::ssize(names_); ++function) {
    const Tensor rewards = experience.rewards.select(1, function);
    metrics[fmt::format("rewards/{}/mean", names_[function])] = number(rewards.nanmean());
    metrics[fmt::format("rewards/{}/std", names_[function])] = number(nan_std(rewards));
  }
  const Tensor rewards = total(experience);
  metrics["reward"] = number(rewards.nanmean());
  metrics["reward_std"] = number(nan_std(rewards));
  metrics["frac_reward_zero_std"] =
      experience.group > 1 ? mean_of(spread_in_group(rewards, experience.group) == 0) : 1;
  return metrics;
}

}  // namespace burnish
