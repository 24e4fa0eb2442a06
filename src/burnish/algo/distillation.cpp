#include "burnish/algo/distillation.h"

#include "burnish/algo/group_algorithm.h"
#include "burnish/parallel/shard_manager.h"

namespace burnish {
namespace {

class DivergenceLoss final : public PolicyLoss {
 public:
  Tensor compute(const TokenOutputs& outputs, const LossInputs& inputs,
                 const Ragged& /*sequences*/) const override {
    return (outputs.divergence * inputs.weights).sum();
  }

  Metrics metrics(const TokenOutputs& outputs, const LossInputs& /*inputs*/,
                  const Ragged& /*sequences*/) const override {
    return {{"entropy", mean_of(outputs.entropy)}};
  }

  bool is_per_token(const LossInputs& /*inputs*/) const override { return true; }
};

/// A teacher's head, on the ranks that have the student's. A sharded one is gathered and copied.
ops::HeadInputs teacher_head(const Model& teacher, const Mesh& mesh) {
  const Weights& weights = teacher.weights();
  const int64_t last = teacher.block_count() - 1;
  if (!teacher.owns(last)) return {};
  const bool gathers = weights.partition().needs_gather();
  ShardManager shards(weights, mesh);
  for (const int64_t block : {int64_t{0}, last}) {
    if (!gathers || (block == 0 && !teacher.has_tied_head())) continue;
    shards.gather(block);
    shards.await(block);
  }
  const Batch no_batch;
  ops::HeadInputs head = teacher.heads().language(teacher.context(no_batch), {});
  for (Tensor* part : {&head.weight, &head.bias}) {
    if (gathers && part->defined()) *part = part->clone();
  }
  return head;
}

/// The teachers' final hidden states for a mini-batch, from which the head makes a chunk of logits at a time.
class TeacherLogits {
 public:
  /// Runs a teacher on the sequences that have `index` among `teachers`.
  void add(ModelRunner& runner, const Model& teacher, int64_t index, const std::vector<Sequence>& sequences,
           const std::vector<int64_t>& teachers) {
    std::vector<Sequence> own;
    std::vector<Range> runs;
    int64_t outputs = 0;
    for (size_t at = 0; at < sequences.size(); outputs += std::ssize(sequences[at++].outputs)) {
      if (teachers[at] != index) continue;
      own.push_back(sequences[at]);
      if (runs.empty() || runs.back().end != outputs) runs.push_back({outputs, outputs});
      runs.back().end += std::ssize(sequences[at].outputs);
    }
    if (own.empty()) return;
    ops::HeadInputs head = teacher_head(teacher, runner.mesh());
    int64_t width = teacher.module() ? teacher.config().vocabulary : teacher.config().hidden;
    if (head.weight.defined()) width = head.weight.size(1);
    Tensor states = runner.states(teacher, own, width);
    if (head.weight.defined()) states = states.to(head.weight.scalar_type());
    int64_t first = 0;
    for (const Range run : runs) {
      head.hidden = states.narrow(0, std::exchange(first, first + run.size()), run.size());
      parts_.push_back({run, teacher.backend(), head});
    }
  }

  void operator()(int64_t first, const Tensor& out) const {
    for (const Part& part : parts_) {
      const Range both{std::max(first, part.outputs.first), std::min(first + out.size(0), part.outputs.end)};
      if (both.size() <= 0) continue;
      ops::head_logits(part.backend, part.head, both.shifted(-part.outputs.first).of(part.head.hidden),
                       both.shifted(-first).of(out));
    }
  }

 private:
  /// Consecutive outputs that have one teacher.
  struct Part {
    Range outputs;
    ops::Backend backend;
    ops::HeadInputs head;
  };

  std::vector<Part> parts_;
};

/// A rollout is one update, with no reference.
GroupOptions as_group_options(const DistillationOptions& options) {
  GroupOptions group;
  static_cast<RlOptions&>(group) = options;
  return group;
}

class Distillation final : public GroupAlgorithm {
 public:
  Distillation(const DistillationOptions& options, const Models& models)
      : GroupAlgorithm(as_group_options(options), models, std::make_unique<DivergenceLoss>(),
                       /*can_use_tape=*/true),
        beta_(static_cast<float>(options.beta)),
        temperature_(static_cast<float>(options.loss_temperature.value_or(options.generation.temperature))),
        teachers_(models.teachers),
        names_(options.teacher_names) {}

  MemoryNeeds memory_needs() const override {
    MemoryNeeds needs = RlAlgorithm::memory_needs();
    needs.models.insert(needs.models.end(), teachers_.begin(), teachers_.end());
    return needs;
  }

 private:
  void estimate_advantages(RolloutBatch& batch, Mode /*mode*/) override {
    batch.loss_inputs.advantages = at::zeros_like(batch.loss_inputs.old_log_probs);
  }

  float token_weight(const TokenCounts& counts) const override { return 1 / counts.mean_per_batch; }

  static std::vector<int64_t> teachers_of(const RolloutBatch& batch, const MiniBatch& mini_batch) {
    std::vector<int64_t> teachers;
    for (const WeightedEpisode& episode : mini_batch.episodes)
      teachers.push_back(batch.teachers.at(episode.index));
    return teachers;
  }

  void prepare_pass(ModelRunner& runner, const RolloutBatch& batch, MiniBatch& mini_batch, Loss& loss,
                    Tape* /*tape*/) const override {
    const std::vector<int64_t> teachers = teachers_of(batch, mini_batch);
    for (const int64_t teacher : teachers)
      require_between("A row's teacher", teacher, 0, std::ssize(teachers_) - 1);
    TeacherLogits logits;
    for (int64_t index = 0; index < std::ssize(teachers_); ++index)
      logits.add(runner, *teachers_[index], index, mini_batch.sequences, teachers);
    loss.teacher_logits = std::move(logits);
    loss.teacher_beta = beta_;
    loss.temperature = temperature_;
    loss.batch_weight = 0;  // As in TRL, distillation has no balance loss.
  }

  void finish_pass(const RolloutBatch& batch, const MiniBatch& mini_batch, const TokenOutputs& outputs,
                   Metrics& metrics) const override {
    const Tensor teachers = mini_batch.layout.repeat_per_element(to_tensor(teachers_of(batch, mini_batch)));
    for (int64_t index = 0; index < std::ssize(names_); ++index) {
      metrics[fmt::format("teacher/{}/jsd", names_[index])] =
          mean_of(outputs.divergence.masked_select(teachers == index));
      metrics[fmt::format("teacher/{}/token_frac", names_[index])] = mean_of(teachers == index);
    }
  }

  float beta_;
  float temperature_;
  std::vector<const Model*> teachers_;
  std::vector<std::string> names_;
};

}  // namespace

void DistillationOptions::check() const {
  RlOptions::check();
  require_between("beta", beta, 0, 1);
  require_positive("temperature", loss_temperature.value_or(1));
  require(rollout_batches(*this) == gradient_accumulation_steps,
          "In distillation a rollout is one step. Leave out generation_batch_size and steps_per_generation.");
}

std::unique_ptr<Algorithm> make_algorithm(const DistillationOptions& options, const Models& models) {
  require(!models.teachers.empty(), "Distillation needs a teacher.");
  for (const Model* teacher : models.teachers) {
    require_language_head(*teacher, "The teacher");
    require_same_vocabulary(models.policy, *teacher, "The teacher");
  }
  return std::make_unique<Distillation>(options, models);
}

}  // namespace burnish
