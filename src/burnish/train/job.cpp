#include "burnish/train/job.h"

#include "burnish/program/composing.h"
#include "burnish/program/flops.h"
#include "burnish/program/packing.h"
#include "burnish/train/dealing.h"
#include "burnish/train/pipeline_timer.h"
#include "burnish/train/readout.h"

namespace burnish {
namespace {

/// What the readout needs of a micro-batch.
struct Share {
  Part part;
  Tensor targets;
  bool learns = false;
};

Tensor packed_tape_rows(std::span<const Sequence> sequences, const Packed& packed, at::Device device) {
  std::vector<int64_t> rows(packed.tokens.size());
  for (size_t index = 0; index < sequences.size(); ++index) {
    for (size_t position = 0; position < packed.rows[index].size(); ++position) {
      rows[packed.rows[index][position]] = sequences[index].tape_rows.at(position);
    }
  }
  return to_tensor(rows, device);
}

/// The job's tape, if all the ranks are to use theirs.
Tape* agreed_tape(const Job& job, const Mesh& mesh) {
  const bool is_filled = job.tape != nullptr && job.tape->layers() > 0;
  if (mesh.world.size() == 1) return is_filled ? job.tape : nullptr;
  const auto is_own = [&](const Sequence& sequence) { return sequence.tape_holder == mesh.replicas.rank(); };
  const bool can = job.tape != nullptr &&
                   (is_filled || std::none_of(job.sequences.begin(), job.sequences.end(), is_own)) &&
                   is_worth_following_tape(job.sequences.first(job.trained), mesh) &&
                   is_worth_following_tape(job.sequences.subspan(job.trained), mesh);
  return agree_on_batch(job.sequences, mesh.world, can) ? job.tape : nullptr;
}

/// This rank's micro-batches and program.
class Plan {
 public:
  Plan(const Job& job, const Mesh& mesh, const Limits& limits) : job_(job), mesh_(mesh), limits_(limits) {
    first_outputs_.push_back(0);
    for (const Sequence& sequence : job.sequences)
      first_outputs_.push_back(first_outputs_.back() + std::ssize(sequence.outputs));
    add({0, job.trained}, /*learns=*/true);
    learning_ = std::ssize(batches_);
    add({job.trained, std::ssize(job.sequences)}, /*learns=*/false);
    program_ = with_sharding(program_, job.model, mesh);

    const Model& model = job.model;
    const int64_t outputs = first_outputs_.back();
    const int64_t by_token = job.scores_tokens && model.heads().language() ? 3 : 0;
    const int64_t labels = model.options().head == "scores" ? model.options().num_labels : 1;
    results_ = at::zeros({1 + outputs * (by_token + (model.heads().has_values() ? labels : 0))},
                         at::device(model.device()).dtype(at::kFloat));
    outcome_.loss = results_[0];
    for (int64_t field = 0; field < by_token; ++field) {
      outcome_.scores.*score_fields.at(field) = results_.narrow(0, 1 + field * outputs, outputs);
    }
    if (model.heads().has_values())
      outcome_.scores.values = results_.slice(0, 1 + by_token * outputs).view({outputs, labels});
  }

  void run(Meter& meter) {
    const Readout readout = [this](int64_t index, const Tensor& state) { return read_out(index, state); };
    const std::array passes{
        Pass{job_.model, batches_, readout, job_.tape, &mesh_, is_timed() ? &timings_ : nullptr}};
    execute(program_, passes, &meter);
    meter.count_flops(count_flops(program_, passes));
  }

  /// Each result is zero on all ranks but the one that found it.
  Outcome share(Meter& meter) const {
    mesh_.world.all().all_reduce(results_, "sharing scores").wait();
    if (is_timed()) meter.note(pipeline_metrics(job_.model, mesh_, timings_, learning_));
    return outcome_;
  }

 private:
  bool is_timed() const { return mesh_.is_pipeline() && mesh_.pipelining.enable_timer && learning_ > 0; }

  void add(Range range, bool learns) {
    if (range.size() == 0) return;
    const std::vector<Range> runs =
        own_micro_batches(job_.sequences.subspan(range.first, range.size()), mesh_,
                          {job_.objective.unit, limits_.micro_batch_tokens, job_.tape != nullptr});
    const double live = learns ? live_micro_batches(mesh_, std::ssize(runs)) : 1;
    std::vector<Route> routes;
    for (const Range run : runs) {
      const Batch& batch = add_micro_batch({range.first + run.first, range.first + run.end}, learns);
      const auto tokens = static_cast<double>(batch.tokens.defined() ? batch.tokens.numel() : 0);
      // A rank with nothing on its tape has no micro-batches, but must visit the blocks that the others do.
      routes.push_back(
          {.micro_batch = std::ssize(batches_) - 1,
           .blocks = job_.model.block_count(),
           .taped_layers = job_.tape ? std::max<int64_t>(job_.tape->layers(), 1) : 0,
           .recomputed_layers = limits_.recomputed_layers(job_.model, std::llround(live * tokens)),
           .first_trained_block = job_.model.first_trained_block()});
    }
    append(program_, compose_pass(job_.model, mesh_, routes, learns));
  }

  const Batch& add_micro_batch(Range range, bool learns) {
    Share& share = shares_.emplace_back(Share{.learns = learns});
    if (range.size() == 0) return batches_.emplace_back();
    const auto own = job_.sequences.subspan(range.first, range.size());
    const Packed packed = pack(own);
    const at::Device device = job_.model.device();
    Batch& batch = batches_.emplace_back(
        make_batch(job_.model, packed, learns ? std::optional(job_.dropout) : std::nullopt));
    if (job_.tape) batch.tape_rows = packed_tape_rows(own, packed, device);
    share.part = {.outputs = {first_outputs_[range.first], first_outputs_[range.end]},
                  .sequences = range,
                  .by_sequence = job_.objective.per_token ? Ragged() : outputs_by_sequence(own, device)};
    if (job_.scores_tokens) share.targets = to_tensor(packed.targets, device);
    return batch;
  }

  Tensor read_out(int64_t index, const Tensor& state) const {
    const Share& share = shares_[index];
    const Objective& objective = job_.objective;
    const HeadReadout heads(job_.model, batches_[index], state, share.targets, objective.temperature,
                            limits_.head_chunk_tokens);
    HeadReadout::Learned found =
        share.learns ? heads.learn(objective, share.part) : HeadReadout::Learned{heads.score()};
    if (!share.learns && objective.loss) found.loss = objective.loss(found.scores, share.part);
    if (found.loss.defined()) outcome_.loss.add_(found.loss);
    for (const auto field : score_fields) {
      if ((found.scores.*field).defined())
        share.part.outputs.of(outcome_.scores.*field).copy_(found.scores.*field);
    }
    return found.state_gradient;
  }

  const Job& job_;
  const Mesh& mesh_;
  const Limits& limits_;
  std::vector<int64_t> first_outputs_;  ///< Of each sequence, and then their number.
  std::vector<Batch> batches_;
  std::vector<Share> shares_;
  int64_t learning_ = 0;  ///< How many of the micro-batches.
  Program program_;
  std::vector<Timing> timings_;
  Tensor results_;  ///< All of the outcome, flat.
  Outcome outcome_;
};

}  // namespace

Outcome perform(Job job, const Mesh& mesh, const Limits& limits, Meter& meter) {
  mesh.check(job.model);
  job.tape = agreed_tape(job, mesh);
  std::optional<Plan> plan;
  mesh.world.together("planning a pass", [&] { plan.emplace(job, mesh, limits); });
  mesh.world.together("taking a batch through the model", [&] { plan->run(meter); });
  return plan->share(meter);
}

}  // namespace burnish
