#include "burnish/algo/rl.h"

#include <ATen/CPUGeneratorImpl.h>

#include "burnish/rollout/generate.h"

namespace burnish {
namespace {

RewardFunctions& required(RewardFunctions* rewards) {
  require(rewards != nullptr, "An RL trainer needs reward functions beside its dataset.");
  return *rewards;
}

/// Gives the reward functions' log each completion's advantage, as the mean over its tokens, or 0 if it is
/// masked.
void log_advantages(const RolloutRequest& request, const RolloutBatch& batch) {
  const Ragged layout = batch.layout();
  const Tensor sums = (batch.loss_inputs.advantages * layout.mask()).sum(1);
  const std::vector<float> means = to_vector<float>(sums / layout.lengths().clamp_min(1));
  std::vector<float> advantages(request.prompts.size() * batch.group_size, NAN);
  for (int64_t index = 0; index < batch.size(); ++index) {
    if (batch.scored_indices[index] >= 0) advantages[batch.scored_indices[index]] = means[index];
  }
  request.rewards.log_advantages(advantages);
}

/// Moves the episodes that have no advantage to the end, and counts them.
int64_t partition_by_advantage(std::vector<WeightedEpisode>& episodes, const Tensor& advantages) {
  const std::vector<int64_t> is_nonzero = to_vector<int64_t>(advantages.ne(0).any(1));
  const auto has_advantage = [&](const WeightedEpisode& episode) { return is_nonzero[episode.index] != 0; };
  return episodes.end() - std::stable_partition(episodes.begin(), episodes.end(), has_advantage);
}

}  // namespace

Metrics RlAlgorithm::step(Step& step) {
  // With TRL's batch options, a step may train on a part of a rollout, or on several.
  while (needs_rollout(step)) {
    const RolloutRequest request = next_request(step);
    RolloutBatch batch = generate(request);
    score(request, batch);
    estimate_advantages(batch, Mode::train);
    log_advantages(request, batch);
    enqueue(std::move(batch));
  }
  return update(step);
}

RolloutBatch RlAlgorithm::generate(const RolloutRequest& request) {
  if (request.mode() == Mode::train) {
    const RandomKey key = derive_key(purpose_key(rl_options_.seed, Purpose::sampling), rollouts_++);
    return sample(request, rl_options_.generation, key, fills_tape_ ? &request.runner.tape() : nullptr,
                  &request.runner.session());
  }
  // Every evaluation uses the same random numbers, so only the model differs between two of them.
  GenerationOptions generation = rl_options_.generation;
  generation.num_generations = rl_options_.num_generations_eval.value_or(generation.num_generations);
  const RandomKey key =
      derive_key(purpose_key(rl_options_.seed, Purpose::evaluation), request.prompts.front().row);
  return sample(request, generation, key);
}

void RlAlgorithm::score(const RolloutRequest& request, RolloutBatch& batch) {
  const Tensor reference = reference_log_probs(request.runner, batch);
  compute_rewards(request, batch);
  batch.loss_inputs.old_log_probs = batch.sampled_log_probs();
  batch.loss_inputs.reference_log_probs = batch.padded(reference);
}

Metrics RlAlgorithm::evaluate(ModelRunner& runner, const Task& task) {
  const auto terminated_length = [](const char* statistic) {
    return fmt::format("completions/{}_terminated_length", statistic);
  };
  EvaluationMetrics metrics;
  for_each_batch(task.dataset, batch_shape().evaluation_rows, [&](const std::vector<Example>& examples) {
    const RolloutRequest request{runner, required(task.rewards), task.environment, examples};
    RolloutBatch batch = generate(request);
    score(request, batch);
    estimate_advantages(batch, Mode::evaluate);
    log_advantages(request, batch);
    batch.metrics.merge(evaluate_loss(runner, batch));

    const double tokens = number(batch.layout().lengths().sum());
    Metrics counts{{"entropy", tokens}, {"kl", tokens}};
    // A batch in which no completion stopped must not count towards the lengths of those that did.
    for (const char* statistic : {"mean", "min", "max"})
      counts[terminated_length(statistic)] = number(batch.stopped().sum());
    metrics.add(batch.metrics, examples.size(), counts);
  });
  Metrics totals = metrics.totals();
  for (const char* statistic : {"mean", "min", "max"}) totals.emplace(terminated_length(statistic), 0);
  return totals;
}

RolloutRequest RlAlgorithm::next_request(Step& step) const {
  const int64_t rows = batch_shape().rows;
  return {step.runner, required(step.task.rewards), step.task.environment, step.take(rows, rows), &step};
}

RolloutBatch RlAlgorithm::sample(const RolloutRequest& request, const GenerationOptions& generation,
                                 RandomKey key, Tape* tape, std::unique_ptr<GenerationSession>* kept) const {
  ModelRunner& runner = request.runner;
  const Profiler::Span phase = runner.profiler().phase("generate");
  std::vector<Tokens> prompts;
  std::vector<int64_t> images;
  std::vector<int64_t> rows;
  for (const Example& example : request.prompts) {
    prompts.push_back(example.sequences.at(0).tokens);
    images.push_back(example.sequences.at(0).images);
    rows.push_back(example.row);
  }
  RolloutBatch batch{.group_size = generation.num_generations,
                     .episodes = own_rollouts(request, generation),
                     .temperature = static_cast<float>(generation.temperature)};
  if (batch.episodes.empty()) {
    batch.tape = tape;
    runner.retry_on_oom([&] {
      batch.episodes = burnish::generate(
          {policy(), generation, runner.limits(), runner.profiler(), tape, runner.mesh(), /*on_token=*/{},
           rl_options_.router_replay, request.environment, rl_options_.full_determinism},
          prompts, key, kept, images, rows);
    });
  }
  for (Episode& episode : batch.episodes) {
    const int64_t prompt = batch.size() / batch.group_size;
    batch.dataset_rows.push_back(rows[prompt]);
    batch.teachers.push_back(request.prompts[prompt].teacher);
    Sequence& sequence = batch.sequences.emplace_back(episode.sequence());
    sequence.images = images[prompt];
    sequence.expert_picks = episode.picks_tensor(policy());
    episode.expert_picks = {};
    if (rl_options_.mask_truncated_completions && !episode.stopped) sequence.outputs.clear();
  }
  return batch;
}

/// The episodes of an environment that does its own generation, or none.
std::vector<Episode> RlAlgorithm::own_rollouts(const RolloutRequest& request,
                                               const GenerationOptions& generation) const {
  if (request.environment == nullptr) return {};
  std::vector<int64_t> rows;
  for (const Example& example : request.prompts)
    rows.insert(rows.end(), generation.num_generations, example.row);
  std::vector<Episode> episodes = request.environment->rollouts(rows);
  if (episodes.empty()) return {};
  require(generation.temperature > 0,
          "adv_estimator remax needs greedy completions, which rollout_func does not give. Choose another.");
  require(episodes.size() == rows.size(), "The environment gave {} episodes for {} rows.", episodes.size(),
          rows.size());
  std::vector<Sequence> sequences;
  for (const Episode& episode : episodes) {
    const Example& example = request.prompts[sequences.size() / generation.num_generations];
    sequences.emplace_back(episode.sequence()).images = example.sequences.at(0).images;
  }
  const std::vector<float> log_probs = to_vector<float>(
      request.runner.score(policy(), sequences, static_cast<float>(generation.temperature)).log_probs);
  auto next = log_probs.begin();
  for (Episode& episode : episodes) {
    episode.log_probs.assign(next, next + episode.sampled_length());
    next += episode.sampled_length();
  }
  return episodes;
}

void RlAlgorithm::compute_rewards(const RolloutRequest& request, RolloutBatch& batch) const {
  const Profiler::Span phase = request.runner.profiler().phase("reward");
  reward_manager_.compute_rewards(request.rewards, batch);
}

Tensor RlAlgorithm::reference_log_probs(ModelRunner& runner, const RolloutBatch& batch) const {
  if (reference_.model() == nullptr) return {};
  const Profiler::Span phase = runner.profiler().phase("score");
  return runner.score(*reference_.model(), batch.sequences, batch.temperature).log_probs;
}

std::vector<int64_t> RlAlgorithm::shuffled_episodes(const RolloutBatch& batch) {
  const RandomKey key = derive_key(purpose_key(rl_options_.seed, Purpose::shuffling), shuffles_++);
  return to_vector<int64_t>(at::randperm(batch.size(), at::detail::createCPUGenerator(key), at::kLong));
}

Metrics RlAlgorithm::policy_pass(ModelRunner& runner, const RolloutBatch& batch,
                                 std::vector<WeightedEpisode> episodes, Mode mode) const {
  const Profiler::Span phase = runner.profiler().phase("train");
  sort_by_index(episodes);
  const int64_t num_forward_only =
      loss_->is_zero_without_advantage() ? partition_by_advantage(episodes, batch.loss_inputs.advantages) : 0;
  Loss loss{.num_forward_only = num_forward_only,
            .temperature = batch.temperature,
            .batch_weight = episodes.empty() ? 0 : episodes.front().batch_weight,
            .replays_routing = rl_options_.router_replay};
  MiniBatch mini_batch(batch, std::move(episodes));
  if (batch.is_on_policy) mini_batch.inputs.old_log_probs.reset();
  Tape* tape = batch.is_on_policy ? batch.tape : nullptr;
  prepare_pass(runner, batch, mini_batch, loss, tape);

  const LossInputs inputs =
      mini_batch.inputs.map([&](const Tensor& values) { return values.to(policy().device()); });
  loss.compute = [&](const TokenOutputs& outputs, const LossChunk& chunk) {
    return loss_->compute(outputs, inputs.map([&](const Tensor& values) { return chunk.outputs.of(values); }),
                          chunk.by_sequence);
  };
  loss.per_token = loss_->is_per_token(inputs);
  const ModelOutput output = runner.run(policy(), mini_batch.sequences, loss, mode, tape);
  const TokenOutputs outputs = output.outputs.to(at::kCPU);
  Metrics metrics = loss_->metrics(outputs, mini_batch.inputs, mini_batch.layout);
  finish_pass(batch, mini_batch, outputs, metrics);
  metrics.merge(output.metrics());
  return metrics;
}

RlAlgorithm::RlAlgorithm(const RlOptions& options, const Models& models, Reference reference,
                         std::unique_ptr<PolicyLoss> loss, bool can_use_tape)
    : Algorithm(options),
      state_(models.state),
      rl_options_(options),
      trained_policy_(add_trained_model({"policy", models.policy, state_->optimizers["policy"],
                                         options.optimizer, options.schedule.learning_rate})),
      reference_(reference),
      reward_manager_(rl_options_),
      loss_(std::move(loss)),
      // Generation has no dropout, so its activations are not those that training with dropout needs.
      fills_tape_(can_use_tape && options.reuse_rollout_activations && !policy().has_dropout() &&
                  !policy().module() && policy().stages().size() == 1) {
  require_language_head(models.policy, "The policy");
  require(!options.reward_names.empty() || !models.teachers.empty(),
          "An RL trainer needs at least one reward function.");
}

BatchShape RlAlgorithm::batch_shape() const {
  const RlOptions& options = rl_options_;
  const bool shuffles = options.shuffle_dataset && options.train_sampling_strategy == "random";
  const int64_t group_size = options.num_generations_eval.value_or(options.generation.num_generations);
  // Generation is fast only for many sequences, so an evaluation takes at least as many as a rollout.
  const int64_t evaluated = std::max(options.per_device_eval_batch_size, rollout_completions(options));
  return {.rows = rollout_prompts(options),
          .evaluation_rows = std::max<int64_t>(evaluated / group_size, 1),
          .order = {.kind = shuffles ? RowOrder::Kind::shuffle_continued : RowOrder::Kind::sequential,
                    .seed = static_cast<uint64_t>(options.data_seed.value_or(options.seed))}};
}

MemoryNeeds RlAlgorithm::memory_needs() const {
  MemoryNeeds needs = reference_.added_to(Algorithm::memory_needs());
  needs.generated_sequences = rollout_completions(rl_options_);
  needs.generated_tokens = needs.generated_sequences * rl_options_.generation.max_completion_length;
  needs.fills_tape = fills_tape_;
  return needs;
}

void RlAlgorithm::start() {
  Algorithm::start();
  rollouts_ = 0;
  shuffles_ = 0;
}

void RlAlgorithm::serialize_progress(const Archive& archive) {
  archive.value("rollouts", rollouts_);
  archive.value("shuffles", shuffles_);
}

void RlAlgorithm::serialize_tensors(const Archive& archive) {
  Algorithm::serialize_tensors(archive);
  reference_.serialize(archive["reference"]);
}

MiniBatch::MiniBatch(const RolloutBatch& batch, std::vector<WeightedEpisode> chosen)
    : episodes(std::move(chosen)) {
  std::vector<int64_t> indices;
  std::vector<float> weights;
  std::vector<float> entropy_weights;
  for (const WeightedEpisode& episode : episodes) {
    sequences.emplace_back(batch.sequences[episode.index]).batch = episode.batch;
    indices.push_back(episode.index);
    weights.push_back(episode.weight);
    entropy_weights.push_back(episode.entropy_weight);
  }
  layout = outputs_by_sequence(sequences);
  const Tensor rows = to_tensor(indices);
  inputs = batch.loss_inputs.map(
      [&](const Tensor& padded) { return layout.flatten(padded.index_select(0, rows)); });
  inputs.weights = layout.repeat_per_element(to_tensor(weights));
  inputs.entropy_weights = layout.repeat_per_element(to_tensor(entropy_weights));
  inputs.sequence_lengths = layout.repeat_per_element(layout.lengths());
}

void sort_by_index(std::vector<WeightedEpisode>& episodes) {
  std::stable_sort(
      episodes.begin(), episodes.end(),
      [](const WeightedEpisode& one, const WeightedEpisode& other) { return one.index < other.index; });
}

int64_t rollout_completions(const RlOptions& options) {
  return options.generation_batch_size.value_or(
      options.per_device_train_batch_size *
      options.steps_per_generation.value_or(options.gradient_accumulation_steps));
}

int64_t rollout_batches(const RlOptions& options) {
  return rollout_completions(options) / options.per_device_train_batch_size;
}

int64_t rollout_prompts(const RlOptions& options) {
  return rollout_completions(options) / options.generation.num_generations;
}

void require_group(const RlOptions& options, std::string_view method) {
  require(options.generation.num_generations >= 2,
          "{} compares the completions of a prompt, so num_generations must be at least 2, but is {}.",
          method, options.generation.num_generations);
}

void RlOptions::check() const {
  TrainingOptions::check();
  generation.check();
  const int64_t completions = rollout_completions(*this);
  require_positive("temperature", generation.temperature);
  require_at_least("num_generations_eval", num_generations_eval.value_or(1), 1);
  require_at_least("steps_per_generation", steps_per_generation.value_or(1), 1);
  require_at_least("generation_batch_size", completions, 1);
  require_at_least("epsilon_high", epsilon_high.value_or(0), 0);
  require_between("overlong_buffer_len", overlong_buffer_len, 0, generation.max_completion_length);
  require(completions % per_device_train_batch_size == 0,
          "generation_batch_size, {}, must be a multiple of per_device_train_batch_size, {}.", completions,
          per_device_train_batch_size);
  require(steps_per_generation.value_or(rollout_batches(*this)) == rollout_batches(*this),
          "generation_batch_size and steps_per_generation disagree. Set only one of them.");
  require(completions % generation.num_generations == 0,
          "A rollout has {} completions (per_device_train_batch_size times steps_per_generation, or else "
          "gradient_accumulation_steps), which must be a multiple of num_generations, {}.",
          completions, generation.num_generations);
  require(!reward_weights || reward_names.empty() || reward_weights->size() == reward_names.size(),
          "reward_weights must have one weight for each of the {} reward functions.", reward_names.size());
  require(train_sampling_strategy != "group_by_length",
          "train_sampling_strategy cannot be group_by_length in an RL trainer, which learns lengths only as "
          "it generates.");
}

}  // namespace burnish
