#include "burnish/rollout/pipeline_decode.h"

#include "burnish/program/planner.h"

namespace burnish {
namespace {

/// Some rows that go through the stages together, as one micro-batch in each step.
struct DecodeGroup {
  Range rows;
  Tensor keys;
  Tensor seen;
  Tensor last_tokens;
  Tensor cache_indices;
  Tensor state_slots;
  ops::PageTable table;

  DecodeGroup(const DecodeContext& context, std::span<const DecodeRow> running, Range range,
              int64_t table_width)
      : rows(range) {
    const auto sequences = rows.of(running);
    const at::Device device = context.model.device();
    const auto collect = [&](auto read) {
      std::vector<int64_t> values(sequences.size());
      std::transform(sequences.begin(), sequences.end(), values.begin(), read);
      return to_tensor(values, device);
    };
    keys = collect([](const DecodeRow& row) { return static_cast<int64_t>(row.key); });
    seen = seen_tokens(context, sequences, rows.size());
    last_tokens = collect([](const DecodeRow& row) { return row.tokens.back(); });
    cache_indices = collect([](const DecodeRow& row) { return row.cache_index(); });
    state_slots = collect([](const DecodeRow& row) { return row.state_slot; });
    table = {page_table(sequences, rows.size(), table_width, device),
             collect([](const DecodeRow& row) { return row.prefill_length; }),
             collect([](const DecodeRow& row) { return row.position(); })};
  }

  /// The tokens of every step but the first are filled in when they are sampled.
  Batch batch(const DecodeContext& context, int64_t step) const {
    const Tensor positions = table.positions + step;
    Batch result{.tokens = step == 0 ? last_tokens : at::zeros_like(last_tokens),
                 .positions = positions,
                 .rotations = context.model.rotations(positions),
                 .paging = Paging{.cache = context.cache,
                                  .slots = cache_slots(table.pages, cache_indices + step),
                                  .table = ops::PageTable{table.pages, table.prompt_lengths, positions},
                                  .states = context.states}};
    set_state_slots(context.model, state_slots, result);
    return result;
  }
};

void rethrow_stage_error(const std::exception_ptr& local, bool has_any_failed) {
  if (local) std::rethrow_exception(local);
  // Out of memory is the mildest error, so at the next barrier the failed stage's own error decides what all
  // do.
  TORCH_CHECK_WITH(OutOfMemoryError, !has_any_failed, "Another stage of the pipeline failed.");
}

}  // namespace

void run_on_all_stages(const Mesh& mesh, const std::function<void()>& work) {
  std::exception_ptr error;
  try {
    work();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  rethrow_stage_error(
      error,
      mesh.pipeline.reduce<int64_t>({error ? 1 : 0}, "preparing to decode", Reduction::max).front() > 0);
}

ops::SamplerOutput sample_on_last_stage(const Model& model, const Mesh& mesh,
                                        const ops::SamplerOutput& sampled,
                                        const std::function<void()>& work) {
  if (!mesh.is_pipeline()) {
    work();
    return sampled;
  }
  // One all-reduce carries all three. Float64 holds both token ids and log-probabilities exactly.
  const Tensor shared = at::zeros({3, sampled.tokens.size(0), sampled.tokens.size(1)}, at::kDouble);
  const Tensor tokens = shared[0];
  const Tensor log_probs = shared[1];
  const Tensor has_failed = shared[2];
  std::exception_ptr error;
  try {
    work();
    if (model.owns(model.block_count() - 1)) {
      tokens.copy_(sampled.tokens.to(at::kCPU));
      log_probs.copy_(sampled.log_probs.to(at::kCPU));
    }
  } catch (const std::exception&) {
    if (mesh.world.has_failed()) throw;
    error = std::current_exception();
    has_failed.fill_(1);
  }
  mesh.pipeline.all_reduce(shared, "sharing sampled tokens").wait();
  rethrow_stage_error(error, has_failed.any().item<bool>());
  return {tokens.to(at::kLong), log_probs.to(at::kFloat)};
}

Decoded pipeline_decode(const DecodeContext& context, const Mesh& mesh, std::span<const DecodeRow> running,
                        int64_t table_width, int64_t steps) {
  const Model& model = context.model;
  const int64_t rows = std::ssize(running);
  const int64_t count = std::min(mesh.pipeline.size(), rows);
  std::vector<DecodeGroup> groups;
  std::vector<Batch> batches;
  ops::SamplerOutput all;
  Tensor picks;
  run_on_all_stages(mesh, [&] {
    for (int64_t group = 0; group < count; ++group) {
      groups.emplace_back(context, running, Range{rows * group / count, rows * (group + 1) / count},
                          table_width);
    }
    if (context.records_picks) picks = model.no_expert_picks(steps * rows);
    for (int64_t step = 0; step < steps; ++step) {
      for (const DecodeGroup& group : groups)
        batches.emplace_back(group.batch(context, step)).expert_picks =
            group.rows.shifted(step * rows).of(picks);
    }
    all = empty_samples(model, steps, rows);
  });

  const Readout readout = [&](int64_t index, const Tensor& hidden) {
    const DecodeGroup& group = groups[index % count];
    const Tensor logits = model.heads().logits(model.context(batches[index]), hidden);
    const ops::SamplerOutput sampled = ops::sample(
        model.backend(), {logits, group.keys, batches[index].positions + 1, group.seen}, context.sampling);
    if (group.seen.defined()) group.seen.scatter_(1, sampled.tokens.unsqueeze(1), true);
    if (index + count < std::ssize(batches)) batches[index + count].tokens.copy_(sampled.tokens);
    write_samples(all, index / count, group.rows, sampled);
    return Tensor();
  };
  const auto work = [&] {
    execute(pipeline_decode_program(model, mesh, count, steps),
            {.model = model, .micro_batches = batches, .readout = readout, .mesh = &mesh}, &context.profiler);
  };
  return {sample_on_last_stage(model, mesh, all, work), picks};
}

}  // namespace burnish
