#include "burnish/algo/lesson.h"

namespace burnish {
namespace {

/// Some episodes of a lesson, with their targets flat, in the order of their outputs.
struct Selection {
  std::vector<Sequence> sequences;
  Ragged layout;
  Targets targets;

  Selection(const Lesson& lesson, const std::vector<Draw>& draws) {
    std::vector<int64_t> episodes;
    std::vector<float> weights;
    std::vector<float> entropy_weights;
    for (const Draw& draw : draws) {
      sequences.push_back(lesson.experience.sequences[draw.episode]);
      episodes.push_back(draw.episode);
      weights.push_back(draw.weight);
      entropy_weights.push_back(draw.entropy_weight);
    }
    layout = outputs_by_sequence(sequences);
    const Tensor rows = to_tensor(episodes);
    targets =
        lesson.targets.map([&](const Tensor& all) { return layout.flatten(all.index_select(0, rows)); });
    targets.weights = layout.spread(to_tensor(weights));
    targets.entropy_weights = layout.spread(to_tensor(entropy_weights));
  }

  Targets on(at::Device device) const {
    return targets.map([&](const Tensor& values) { return values.to(device); });
  }
};

Targets part_of(const Targets& targets, const Part& part) {
  return targets.map([&](const Tensor& values) { return part.outputs.of(values); });
}

/// Puts the samples of a prompt side by side, so that they share it.
void sort_by_episode(std::vector<Draw>& draws) {
  std::stable_sort(draws.begin(), draws.end(),
                   [](const Draw& one, const Draw& other) { return one.episode < other.episode; });
}

/// Moves the episodes that have no advantage to the end, and counts them.
int64_t set_aside_without_advantage(std::vector<Draw>& draws, const Tensor& advantages) {
  const std::vector<int64_t> has_advantage = to_vector<int64_t>(advantages.ne(0).any(1));
  const auto learns = [&](const Draw& draw) { return has_advantage[draw.episode] != 0; };
  return draws.end() - std::stable_partition(draws.begin(), draws.end(), learns);
}

}  // namespace

void Lesson::carry(const Archive& archive) {
  std::vector<int64_t> prompt_lengths;
  std::vector<int64_t> lengths;
  Tokens tokens;
  for (const Sequence& sequence : experience.sequences) {
    prompt_lengths.push_back(std::ssize(sequence.tokens) - std::ssize(sequence.outputs));
    lengths.push_back(std::ssize(sequence.tokens));
    tokens.insert(tokens.end(), sequence.tokens.begin(), sequence.tokens.end());
  }
  archive.numbers("prompt_lengths", prompt_lengths);
  archive.numbers("lengths", lengths);
  archive.numbers("tokens", tokens);
  archive.tensor("advantages", targets.advantages);
  archive.tensor("old_log_probs", targets.old_log_probs);
  archive.tensor("reference_log_probs", targets.reference_log_probs);
  if (!archive.is_loading() || archive.has("temperature")) archive.value("temperature", temperature);
  if (!archive.is_loading()) return;
  is_fresh = false;
  experience = {};
  auto start = tokens.begin();
  for (size_t episode = 0; episode < lengths.size(); start += lengths[episode++]) {
    const auto prompt_end = start + prompt_lengths[episode];
    experience.sequences.push_back(continued({start, prompt_end}, {prompt_end, start + lengths[episode]}));
  }
}

Metrics Lesson::teach_policy(Runner& runner, const Model& policy, const PolicyLoss& loss,
                             std::vector<Draw> draws, Mode mode) const {
  const Meter::Span phase = runner.meter().phase("train");
  sort_by_episode(draws);
  const int64_t untrained =
      loss.needs_advantage() ? set_aside_without_advantage(draws, targets.advantages) : 0;
  Selection selection(*this, draws);
  if (is_fresh) selection.targets.old_log_probs.reset();
  const Targets on_device = selection.on(policy.device());
  const Tensor lengths = selection.layout.spread(selection.layout.lengths()).to(policy.device());

  const Objective objective{.loss =
                                [&](const Scores& scores, const Part& part) {
                                  return loss(scores, part_of(on_device, part), part.outputs.of(lengths),
                                              part.by_sequence);
                                },
                            .per_token = loss.is_per_token(on_device),
                            .untrained = untrained,
                            .temperature = temperature};
  const Outcome outcome =
      runner.run(policy, selection.sequences, objective, mode, is_fresh ? experience.tape : nullptr);
  Metrics found = loss.metrics(on_host(outcome.scores), selection.targets, selection.layout);
  found["loss"] = number(outcome.loss);
  return found;
}

Metrics Lesson::teach_critic(Runner& runner, const Model& critic, double coefficient, double clip,
                             std::vector<Draw> draws, Mode mode) const {
  const Meter::Span phase = runner.meter().phase("train");
  sort_by_episode(draws);
  const Selection selection(*this, draws);
  const Targets on_device = selection.on(critic.device());
  const auto loss = [&](const Scores& scores, const Part& part) {
    const Targets own = part_of(on_device, part);
    return coefficient * (value_losses(scores.values.squeeze(1), own, clip) * own.weights).sum();
  };
  const Outcome outcome = runner.run(critic, selection.sequences, {.loss = loss}, mode);
  return {{"loss", number(outcome.loss)},
          {"loss/value_avg", mean_of(value_losses(outcome.scores.values.squeeze(1), on_device, clip))}};
}

}  // namespace burnish
