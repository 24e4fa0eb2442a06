#include "burnish/program/planner.h"

#include "burnish/program/checker.h"
#include "burnish/program/packing.h"
#include "burnish/program/schedules.h"
#include "burnish/program/sharding.h"

namespace burnish {
namespace {

using Sequences = std::span<const Sequence>;

constexpr int64_t min_slice_tokens = 16;

/// For each replica, the sequences that it generated. The ranges cover all the sequences only if those are
/// sorted by replica.
std::vector<Range> shares_by_tape(Sequences sequences, int64_t replicas) {
  std::vector<Range> shares(replicas);
  int64_t end = 0;
  for (int64_t replica = 0; replica < replicas; ++replica) {
    const int64_t first = end;
    while (end < std::ssize(sequences) && sequences[end].tape_replica == replica) ++end;
    shares[replica] = {first, end};
  }
  return shares;
}

bool is_tape_faster(Sequences sequences, int64_t replicas) {
  const auto max_tokens = [&](const std::vector<Range>& shares) {
    int64_t tokens = 0;
    for (const Range share : shares) tokens = std::max(tokens, packed_tokens(share.of(sequences)));
    return tokens;
  };
  const std::vector<Range> shares = shares_by_tape(sequences, replicas);
  // The tape saves the forward pass, which is a third of the work.
  return shares.back().end == std::ssize(sequences) &&
         2 * max_tokens(shares) <= 3 * max_tokens(split_evenly(sequences, replicas));
}

std::vector<Range> local_micro_batches(Sequences sequences, const Mesh& mesh, int64_t max_tokens,
                                       const PassRequest& request) {
  if (mesh.world.size() == 1) return split_micro_batches(sequences, max_tokens, request.keep_together);
  const int64_t replicas = mesh.data_parallel.size();
  const std::vector<Range> shares = request.tape ? shares_by_tape(sequences, replicas)
                                                 : split_evenly(sequences, replicas, request.keep_together);
  const PipelineOptions& pipeline = mesh.pipeline_options;
  int64_t count = mesh.is_pipeline() ? std::max(pipeline.micro_batches, pipeline.min_micro_batches()) : 1;
  for (const Range share : shares) {
    count = std::max(count,
                     std::ssize(split_micro_batches(share.of(sequences), max_tokens, request.keep_together)));
  }
  const Range share = shares[mesh.data_parallel.rank()];
  std::vector<Range> parts = split_evenly(share.of(sequences), count, request.keep_together);
  for (Range& part : parts) part = part.shifted(share.first);
  return parts;
}

Batch pack_micro_batch(const Model& model, const PassRequest& request, MicroBatch& micro_batch) {
  const Sequences sequences = micro_batch.sequences.of(request.sequences);
  if (sequences.empty()) return {};
  Packed packed = pack(sequences);
  Batch batch = make_batch(
      model, sequences, packed,
      micro_batch.is_training || request.has_dropout ? std::optional(request.dropout_key) : std::nullopt);
  if (request.replays_routing) replay_routing(sequences, packed, batch);
  micro_batch.targets = std::move(packed.targets);
  micro_batch.rows = packed.rows;
  if (request.tape == nullptr) return batch;

  std::vector<int64_t> tape_rows(packed.tokens.size());
  for (size_t index = 0; index < sequences.size(); ++index) {
    for (size_t position = 0; position < packed.rows[index].size(); ++position) {
      tape_rows[packed.rows[index][position]] = sequences[index].tape_rows.at(position);
    }
  }
  batch.tape_rows = to_tensor(tape_rows, model.device());
  return batch;
}

/// A rank's peak activation memory in training, in units of one micro-batch through the whole model.
double micro_batches_in_flight(const Mesh& mesh, int64_t micro_batches) {
  if (!mesh.is_pipeline()) return 1;
  PipelineSchedule schedule = training_schedule(mesh.pipeline_options, micro_batches);
  const double peak = simulate(schedule, even_costs(schedule.stages)).max_activations();
  // A record that waits for its weight gradient also holds gradients, of about its own size.
  return peak * (mesh.pipeline_options.splits_backward() ? 2 : 1) / static_cast<double>(mesh.pipeline.size());
}

Program local_pipeline_program(const Model& model, const Mesh& mesh, PipelineSchedule schedule,
                               std::vector<MicroBatchPlan> plans, bool is_training) {
  simulate(schedule, estimate_costs(model.stages(), model.head_cost(), is_training));
  const PipelinePass pass{model.stages(), std::move(plans), is_training,
                          is_training && mesh.pipeline_options.enable_offload_queue};
  std::vector<Program> programs = pipeline_programs(schedule, pass);
  check_programs(programs, pass, schedule.feedback);
  return std::move(programs[mesh.pipeline.rank()]);
}

Program pass_program(const Model& model, const Mesh& mesh, const std::vector<MicroBatchPlan>& plans,
                     bool is_training) {
  if (mesh.is_pipeline()) {
    const StageLayout stages = mesh.pipeline_options.stages();
    const int64_t count = std::ssize(plans);
    return local_pipeline_program(model, mesh,
                                  is_training ? training_schedule(mesh.pipeline_options, count)
                                              : forward_schedule(stages, count, stages.ranks),
                                  plans, is_training);
  }
  Program program;
  for (const MicroBatchPlan& plan : plans)
    append(program, is_training ? training_program(plan) : scoring_program(plan));
  return program;
}

std::vector<MicroBatchPlan> forward_plans(const Model& model, int64_t count, int64_t taped_layers) {
  std::vector<MicroBatchPlan> plans(count);
  for (int64_t index = 0; index < count; ++index) plans[index] = {index, model.block_count(), taped_layers};
  return plans;
}

}  // namespace

Tape* agree_on_tape(const PassRequest& request, const Mesh& mesh) {
  const bool is_filled = request.tape != nullptr && request.tape->layers() > 0;
  if (mesh.world.size() == 1) return is_filled ? request.tape : nullptr;
  const Sequences sequences = request.sequences;
  const int64_t replicas = mesh.data_parallel.size();
  const auto is_local = [&](const Sequence& sequence) {
    return sequence.tape_replica == mesh.data_parallel.rank();
  };
  const bool can_use = request.tape != nullptr &&
                       (is_filled || std::none_of(sequences.begin(), sequences.end(), is_local)) &&
                       is_tape_faster(sequences.first(request.num_with_backward), replicas) &&
                       is_tape_faster(sequences.subspan(request.num_with_backward), replicas);

  constexpr std::string_view operation = "comparing batches";
  RandomKey key = sequences.size();
  for (const Sequence& sequence : sequences) key = derive_key(key, sequence.fingerprint());
  const auto hash = static_cast<int64_t>(key >> 1);
  mesh.world.barrier(operation);
  const auto [min_hash, negated_max_hash, all_can_use] =
      mesh.world.all().reduce(std::array<int64_t, 3>{hash, -hash, can_use}, operation, Reduction::min);
  require(min_hash == -negated_max_hash,
          "The ranks have different rows in one batch. Give each rank the whole dataset, in the same order, "
          "because "
          "Burnish divides every batch among them. Do not split it by rank, and seed any shuffle.");
  return all_can_use != 0 ? request.tape : nullptr;
}

PassPlan plan_pass(const Model& model, const Mesh& mesh, const MemoryLimits& limits,
                   const PassRequest& request) {
  std::vector<int64_t> output_offsets{0};
  for (const Sequence& sequence : request.sequences)
    output_offsets.push_back(output_offsets.back() + std::ssize(sequence.outputs));
  PassPlan pass{.outputs = output_offsets.back()};

  for (const bool is_training : {true, false}) {
    const Range range = is_training ? Range{0, request.num_with_backward}
                                    : Range{request.num_with_backward, std::ssize(request.sequences)};
    if (range.size() == 0) continue;
    const std::vector<Range> parts =
        local_micro_batches(range.of(request.sequences), mesh, limits.micro_batch_tokens, request);
    const double in_flight = is_training ? micro_batches_in_flight(mesh, std::ssize(parts)) : 1;
    std::vector<MicroBatchPlan> plans;
    for (const Range part : parts) {
      const Range sequences = part.shifted(range.first);
      pass.micro_batches.push_back(
          {sequences, {output_offsets[sequences.first], output_offsets[sequences.end]}, is_training});
      Batch& batch = pass.batches.emplace_back(pack_micro_batch(model, request, pass.micro_batches.back()));
      const auto tokens = static_cast<double>(batch.tokens.defined() ? batch.tokens.numel() : 0);
      // A rank with an empty tape has only empty micro-batches, but must visit the same blocks as the others.
      plans.push_back({.micro_batch = std::ssize(pass.batches) - 1,
                       .blocks = model.block_count(),
                       .taped_layers = request.tape ? std::max<int64_t>(request.tape->layers(), 1) : 0,
                       .recomputed_layers = limits.recomputed_layers(model, std::llround(in_flight * tokens)),
                       .first_trained_block = model.first_trained_block()});
      batch.offloads_inputs = tokens * in_flight > static_cast<double>(limits.offload_above_tokens);
      // Slices are recomputed, which costs nothing where the layers are recomputed anyway.
      if (!request.tape && (!is_training || plans.back().recomputed_layers == model.layer_count()))
        batch.feed_forward_tokens = std::max(limits.micro_batch_tokens, min_slice_tokens);
      batch.for_module.has_backward = is_training && plans.back().first_trained_block == 0;
      batch.for_module.recomputed_layers = plans.back().recomputed_layers;
    }
    append(pass.program, pass_program(model, mesh, plans, is_training));
  }

  const bool gathers = mesh.partition().needs_gather();
  if (gathers || mesh.data_parallel.size() > 1) {
    pass.program = with_sharding(pass.program, {.has_tied_head = model.has_tied_head(),
                                                .gathers = gathers,
                                                .keeps_weights = !mesh.sharding.reshard_after_forward,
                                                .keeps_gradients = mesh.sharding.no_sync || !gathers});
  }
  return pass;
}

Program prefill_program(const Model& model, const Mesh& mesh, int64_t micro_batches, int64_t taped_layers) {
  const std::vector<MicroBatchPlan> plans = forward_plans(model, micro_batches, taped_layers);
  if (mesh.is_pipeline()) return pass_program(model, mesh, plans, /*is_training=*/false);
  Program program;
  for (const MicroBatchPlan& plan : plans) append(program, generation_program(plan));
  return program;
}

Program pipeline_decode_program(const Model& model, const Mesh& mesh, int64_t groups, int64_t steps) {
  PipelineSchedule schedule = forward_schedule(mesh.pipeline_options.stages(), groups * steps, groups);
  schedule.feedback = groups;
  return local_pipeline_program(model, mesh, std::move(schedule), forward_plans(model, groups * steps, 0),
                                /*is_training=*/false);
}

}  // namespace burnish
