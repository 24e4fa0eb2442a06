#include "burnish/model/footprint.h"

#include "burnish/core/memory.h"
#include "burnish/core/numbers.h"

namespace burnish {
namespace {

constexpr double bytes_of_8bit_moments = 2.04;
constexpr double bytes_of_nested_4bit_weight = 0.517;
constexpr int64_t weights_per_adapter_weight = 200;  // As for rank 16 on all linear layers of an 8B model.

int64_t times(int64_t count, double bytes) {
  return std::llround(static_cast<double>(count) * bytes);
}

struct Change {
  std::string options;
  int64_t bytes;
};

/// Each builds on the one before it, unless its text says otherwise.
std::vector<Change> changes_by_cost(const Footprint& now) {
  std::vector<Change> changes;
  const auto add = [&](std::string options, const Footprint& then) {
    changes.push_back({std::move(options), then.state().total() + then.reference_bytes});
  };
  const bool trains_much = now.counts.trained > (now.counts.frozen + 2 * now.counts.quantized_bytes) / 10;
  Footprint full = now;
  if (now.counts.trained > 0 && now.optimizer_bytes_per_parameter > 3) {
    full.optimizer_bytes_per_parameter = bytes_of_8bit_moments;
    add("8-bit Adam (optim=adamw_8bit)", full);
  }
  if (trains_much && now.has_master_copy && now.dtype == at::kBFloat16) {
    full.has_master_copy = false;
    add("8-bit Adam with stochastic rounding (optim=adamw_8bit, bf16_stochastic_round)", full);
  }
  Footprint adapted = now;
  if (trains_much) {
    adapted.counts.frozen += now.counts.trained;
    adapted.counts.trained = adapted.counts.frozen / weights_per_adapter_weight;
    adapted.reference_bytes = 0;
    add("a LoRA adapter (use_peft)", adapted);
  }
  if (now.counts.quantizable > now.counts.quantized_bytes) {
    add(trains_much ? "QLoRA (use_peft, load_in_4bit, use_bnb_nested_quant)"
                    : "a 4-bit base (load_in_4bit, use_bnb_nested_quant)",
        adapted.quantized());
  }
  return changes;
}

}  // namespace

std::string StateBytes::describe() const {
  return fmt::format("weights take {:.2f}, gradients {:.2f} and the optimizer {:.2f}", gibibytes(weights),
                     gibibytes(gradients), gibibytes(optimizer));
}

ParameterCounts count_parameters(const Weights& weights, bool is_native) {
  ParameterCounts counts;
  for (const Parameter& parameter : weights.parameters()) {
    const int64_t block = weights.block_of(parameter);
    if (weights.blocks()[block].ownership == Ownership::none) continue;
    const int64_t size = parameter.stored_size() / weights.partition().shards;
    if (parameter.is_quantized()) {
      counts.quantized_bytes += size;
      continue;
    }
    (parameter.trainable ? counts.trained : counts.frozen) += size;
    if (is_native && block > 0 && (parameter.role == Role::matrix || parameter.role == Role::experts))
      counts.quantizable += size;
  }
  return counts;
}

Footprint::Footprint(ParameterCounts parameter_counts, at::ScalarType compute_dtype,
                     const ModelOptions& options)
    : counts(parameter_counts),
      dtype(compute_dtype),
      has_master_copy(compute_dtype != at::kFloat && !options.bf16_stochastic_round),
      optimizer_bytes_per_parameter(options.optimizer_bytes_per_parameter) {}

StateBytes Footprint::state() const {
  const auto compute_bytes = static_cast<int64_t>(c10::elementSize(dtype));
  return {.weights = (counts.frozen + counts.trained) * compute_bytes + counts.quantized_bytes +
                     (has_master_copy ? counts.trained * float_bytes : 0),
          .gradients = counts.trained * float_bytes,
          .optimizer = times(counts.trained, optimizer_bytes_per_parameter)};
}

Footprint Footprint::quantized() const {
  Footprint smaller = *this;
  const int64_t count = std::min(counts.quantizable, counts.frozen);
  smaller.counts.frozen -= count;
  smaller.counts.quantizable -= count;
  smaller.counts.quantized_bytes += times(count, bytes_of_nested_4bit_weight);
  return smaller;
}

std::string Footprint::advice(int64_t available) const {
  const int64_t room_to_compute = std::min<int64_t>(available / 20, 384 << 20);
  const std::vector<Change> changes = changes_by_cost(*this);
  std::vector<std::string> fitting;
  for (const Change& change : changes) {
    if (change.bytes + room_to_compute <= available)
      fitting.push_back(fmt::format("{}, at {:.2f} GiB", change.options, gibibytes(change.bytes)));
  }
  constexpr std::string_view others =
      "shard or offload the model (fsdp), use a smaller one, or raise memory_budget if it is set";
  if (changes.empty()) return fmt::format("You can {}.", others);
  if (fitting.empty()) {
    const Change& smallest = *std::ranges::min_element(changes, {}, &Change::bytes);
    return fmt::format("Even {} would take about {:.2f} GiB, and it needs room to compute. You can {}.",
                       smallest.options, gibibytes(smallest.bytes), others);
  }
  std::string text = fmt::format("The least change that would fit is {}.", fitting.front());
  if (fitting.size() > 1) {
    text += fmt::format(" At more cost to speed or quality, so would {}.",
                        fmt::join(fitting.begin() + 1, fitting.end(), "; or "));
  }
  return fmt::format("{} You can also {}.", text, others);
}

void Footprint::require_fits(at::Device device) const {
  const int64_t capacity = memory_capacity(device);
  if (state().total() <= capacity) return;
  fail("The run does not fit in {:.2f} GiB: {}. {}", gibibytes(capacity), state().describe(),
       advice(capacity));
}

}  // namespace burnish
