#include "burnish/train/runner.h"

#include <c10/util/ScopeExit.h>

#include "burnish/core/memory.h"
#include "burnish/program/executor.h"
#include "burnish/program/packing.h"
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

Scores joined(const std::vector<Scores>& parts) {
  Scores all;
  for (const auto field : score_fields) {
    if (parts.empty() || !(parts.front().*field).defined()) continue;
    std::vector<Tensor> pieces(parts.size());
    std::transform(parts.begin(), parts.end(), pieces.begin(),
                   [&](const Scores& part) { return part.*field; });
    all.*field = at::cat(pieces);
  }
  return all;
}

}  // namespace

/// One call's micro-batches and program.
struct Runner::Job {
  const Model& model;
  std::span<const Sequence> sequences;
  const Objective& objective;
  const Limits& limits;
  Tape* tape = nullptr;
  bool scores_tokens = true;

  std::vector<Batch> batches;
  std::vector<Share> shares;
  Program program;

  /// Adds micro-batches for some of the sequences. With a dropout key they learn.
  void add(Range range, std::optional<RandomKey> dropout) {
    const auto own = sequences.subspan(range.first, range.size());
    for (const Range run : cut_micro_batches(own, limits.micro_batch_tokens, objective.unit)) {
      add_micro_batch({range.first + run.first, range.first + run.end}, dropout);
    }
  }

  void add_micro_batch(Range range, std::optional<RandomKey> dropout) {
    const auto own = sequences.subspan(range.first, range.size());
    const Packed packed = pack(own);
    const at::Device device = model.device();
    const Route route{.micro_batch = std::ssize(batches),
                      .blocks = model.block_count(),
                      .taped_layers = tape ? tape->layers() : 0,
                      .recomputed_layers = limits.recomputed_layers(model, std::ssize(packed.tokens)),
                      .first_trained_block = model.first_trained_block()};
    const Program actions = dropout ? training_program(route) : scoring_program(route);
    program.insert(program.end(), actions.begin(), actions.end());

    Batch& batch = batches.emplace_back(make_batch(model, packed, dropout));
    if (route.taped_layers > 0) batch.tape_rows = packed_tape_rows(own, packed, device);
    const int64_t first_output = shares.empty() ? 0 : shares.back().part.outputs.end;
    shares.push_back(
        {.part = {.outputs = {first_output, first_output + std::ssize(packed.targets)},
                  .sequences = range,
                  .by_sequence = objective.per_token ? Ragged() : outputs_by_sequence(own, device)},
         .targets = scores_tokens ? to_tensor(packed.targets, device) : Tensor(),
         .learns = dropout.has_value()});
  }
};

Scores on_host(const Scores& scores) {
  Scores host;
  for (const auto field : score_fields) {
    if ((scores.*field).defined()) host.*field = (scores.*field).to(at::kCPU);
  }
  return host;
}

Outcome Runner::perform(const Job& job) {
  Tensor loss = at::zeros({}, at::device(job.model.device()).dtype(at::kFloat));
  std::vector<Scores> parts(job.shares.size());
  const Readout readout = [&](int64_t index, const Tensor& state) {
    const Share& share = job.shares[index];
    const HeadReadout heads(job.model, job.batches[index], state, share.targets, job.objective.temperature,
                            limits_.head_chunk_tokens);
    if (!share.learns) {
      parts[index] = heads.score();
      if (job.objective.loss) loss += job.objective.loss(parts[index], share.part);
      return Tensor();
    }
    const HeadReadout::Learned learned = heads.learn(job.objective, share.part);
    parts[index] = learned.scores;
    loss += learned.loss;
    return learned.state_gradient;
  };
  const std::array passes{Pass{job.model, job.batches, readout, job.tape}};
  execute(job.program, passes, &meter_);
  meter_.count_flops(count_flops(job.program, passes));
  return {loss, joined(parts)};
}

Scores Runner::score(const Model& model, std::span<const Sequence> sequences, float temperature, Tape* tape) {
  return run(model, sequences, {.temperature = temperature}, Mode::evaluate, tape).scores;
}

Tensor Runner::values(const Model& model, std::span<const Sequence> sequences, Tape* tape) {
  const Objective none;
  Outcome outcome;
  retrying([&] {
    Job job{model, sequences, none, limits_, tape, /*scores_tokens=*/false};
    job.add({0, std::ssize(sequences)}, {});
    outcome = perform(job);
  });
  return outcome.scores.values;
}

Outcome Runner::run(const Model& model, std::span<const Sequence> sequences, const Objective& objective,
                    Mode mode, Tape* tape) {
  const bool learns = mode == Mode::learn;
  const int64_t trained = learns ? std::ssize(sequences) - objective.untrained : 0;
  Outcome outcome;
  const auto work = [&] {
    if (learns) dropout_key_ = derive_key(dropout_key_, 0);
    Job job{model, sequences, objective, limits_, tape};
    job.add({0, trained}, dropout_key_);
    job.add({trained, std::ssize(sequences)}, {});
    outcome = perform(job);
  };
  retrying(work, learns ? &model : nullptr);
  return outcome;
}

void Runner::retrying(const std::function<void()>& work, const Model* learner) {
  // Only the outermost call knows all that must be done again.
  if (std::exchange(is_retrying_, true)) return work();
  const auto finish = c10::make_scope_exit([&] { is_retrying_ = false; });
  for (const RandomKey first_key = dropout_key_;; dropout_key_ = first_key) {
    try {
      return work();
    } catch (const std::exception& error) {
      if (!is_out_of_memory(error)) throw;
    }
    require(limits_.shrink(),
            "The device ran out of memory even for one sequence at a time. Lower max_length or "
            "max_completion_length, train a LoRA adapter (use_peft), or free memory on the device.");
    tape_.release();
    meter_.count("out_of_memory_retries");
    if (learner) learner->weights().zero_gradients();
  }
}

}  // namespace burnish
