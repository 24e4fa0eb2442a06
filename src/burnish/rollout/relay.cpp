#include "burnish/rollout/relay.h"

#include "burnish/program/composing.h"
#include "burnish/program/flops.h"

namespace burnish {
namespace {

/// Some of the rows, which go through the stages together.
struct RelayGroup {
  Range rows;
  Tensor keys;
  Tensor seen;
  Tensor last_tokens;
  Tensor entries;
  ops::PageTable table;

  RelayGroup(const Decoding& decoding, std::span<const DecodeRow> live, Range own, int64_t table_width)
      : rows(own) {
    const auto sequences = live.subspan(rows.first, rows.size());
    const at::Device device = decoding.model.device();
    const auto of_each = [&](auto read) {
      std::vector<int64_t> values(sequences.size());
      std::transform(sequences.begin(), sequences.end(), values.begin(), read);
      return to_tensor(values, device);
    };
    keys = of_each([](const DecodeRow& row) { return static_cast<int64_t>(row.key); });
    seen = seen_tokens(decoding, sequences, rows.size());
    last_tokens = of_each([](const DecodeRow& row) { return row.completion.back(); });
    entries = of_each([](const DecodeRow& row) { return row.entry(); });
    table = {page_table(sequences, rows.size(), table_width, device),
             of_each([](const DecodeRow& row) { return std::ssize(row.prompt); }),
             of_each([](const DecodeRow& row) { return row.position(); })};
  }

  /// After the first step, the tokens are still to be sampled.
  Batch batch(const Decoding& decoding, int64_t step) const {
    const Tensor positions = table.positions + step;
    return {.tokens = step == 0 ? last_tokens : at::zeros_like(last_tokens),
            .positions = positions,
            .rotation = decoding.model.rotation(positions),
            .paging = Paging{.layers = decoding.cache,
                             .slots = cache_slots(table.pages, entries + step),
                             .table = ops::PageTable{table.pages, table.prompt_lengths, positions}}};
  }
};

ops::Sampled decode_groups(const Decoding& decoding, const Mesh& mesh, const std::vector<RelayGroup>& groups,
                           const std::vector<Batch>& batches, const ops::Sampled& all) {
  const Model& model = decoding.model;
  const int64_t count = std::ssize(groups);
  const Readout readout = [&](int64_t index, const Tensor& state) {
    const RelayGroup& group = groups[index % count];
    const Tensor logits = model.heads().logits(model.context(batches[index]), state);
    const ops::Sampled sampled = ops::sample(
        model.backend(), {logits, group.keys, batches[index].positions + 1, group.seen}, decoding.rule);
    if (group.seen.defined()) group.seen.scatter_(1, sampled.tokens.unsqueeze(1), true);
    if (index + count < std::ssize(batches)) batches[index + count].tokens.copy_(sampled.tokens);
    group.rows.of(all.tokens[index / count]).copy_(sampled.tokens);
    group.rows.of(all.log_probs[index / count]).copy_(sampled.log_probs);
    return Tensor();
  };
  const Program program = compose_decoding(model, mesh, count, all.tokens.size(0));
  const std::array passes{Pass{.model = model, .micro_batches = batches, .readout = readout, .mesh = &mesh}};
  execute(program, passes, &decoding.meter);
  decoding.meter.count_flops(count_flops(program, passes));
  return all;
}

void follow_fault(const std::exception_ptr& own, bool is_anywhere) {
  if (own) std::rethrow_exception(own);
  // This is the mildest failure, so when the ranks next meet, the other stage's own decides what they do.
  TORCH_CHECK_WITH(OutOfMemoryError, !is_anywhere, "Another stage of the pipeline failed.");
}

}  // namespace

void on_every_stage(const Mesh& mesh, const std::function<void()>& work) {
  std::exception_ptr fault;
  try {
    work();
  } catch (const std::exception&) {
    fault = std::current_exception();
  }
  follow_fault(
      fault,
      mesh.pipeline.reduce<int64_t>({fault ? 1 : 0}, "preparing to decode", Reduction::most).front() > 0);
}

ops::Sampled from_last_stage(const Decoding& decoding, const Mesh& mesh, int64_t steps, int64_t rows,
                             const std::function<ops::Sampled()>& work) {
  if (!mesh.is_pipeline()) return work();
  // Tokens, log-probabilities, and a mark of failure.
  const Tensor shared = at::zeros({3, steps, rows}, at::kDouble);
  std::exception_ptr fault;
  try {
    const ops::Sampled sampled = work();
    if (decoding.model.holds(decoding.model.block_count() - 1)) {
      shared[0].copy_(sampled.tokens.to(at::kCPU));
      shared[1].copy_(sampled.log_probs.to(at::kCPU));
    }
  } catch (const std::exception&) {
    if (mesh.world.has_failed()) throw;
    fault = std::current_exception();
    shared[2].fill_(1);
  }
  mesh.pipeline.all_reduce(shared, "sharing sampled tokens").wait();
  follow_fault(fault, shared[2].any().item<bool>());
  return {shared[0].to(at::kLong), shared[1].to(at::kFloat)};
}

ops::Sampled decode_in_relay(const Decoding& decoding, const Mesh& mesh, std::span<const DecodeRow> live,
                             int64_t table_width, int64_t steps) {
  const int64_t rows = std::ssize(live);
  const int64_t count = std::min(mesh.pipeline.size(), rows);
  std::vector<RelayGroup> groups;
  std::vector<Batch> batches;
  ops::Sampled all;
  on_every_stage(mesh, [&] {
    for (int64_t group = 0; group < count; ++group) {
      groups.emplace_back(decoding, live, Range{rows * group / count, rows * (group + 1) / count},
                          table_width);
    }
    for (int64_t step = 0; step < steps; ++step) {
      for (const RelayGroup& group : groups) batches.push_back(group.batch(decoding, step));
    }
    all.tokens = groups.front().keys.new_empty({steps, rows});
    all.log_probs = at::empty_like(all.tokens, at::kFloat);
  });
  return from_last_stage(decoding, mesh, steps, rows,
                         [&] { return decode_groups(decoding, mesh, groups, batches, all); });
}

}  // namespace burnish
