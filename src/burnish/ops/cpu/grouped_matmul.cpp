// Each expert's rows are copied together, multiplied while they are in the cache, and copied back.

#include <cstring>
#include <span>

#include "burnish/ops/cpu/launch.h"
#include "burnish/ops/cpu/operators.h"

namespace burnish::ops::cpu {
namespace {

using Picks = std::span<const int64_t>;

/// Calls `work(expert, picks)` for each expert that has any. If there are many, each thread takes whole
/// experts, the largest first. Otherwise the threads share each product.
template <typename Work>
void for_each_expert(const ExpertGroups& groups, const Work& work) {
  require_within("A pick", groups.picks, groups.picks.numel());
  require_within("An expert's offset", groups.offsets, groups.picks.numel() + 1);
  const Picks all(pointer<int64_t>(groups.picks), groups.picks.numel());
  const int64_t* offsets = pointer<int64_t>(groups.offsets);
  std::vector<std::pair<int64_t, Picks>> tasks;
  for (int64_t expert = 0; expert + 1 < groups.offsets.numel(); ++expert) {
    const int64_t count = offsets[expert + 1] - offsets[expert];
    if (count > 0) tasks.emplace_back(expert, all.subspan(offsets[expert], count));
  }
  std::ranges::sort(tasks, std::greater(), [](const auto& task) { return task.second.size(); });

  if (std::ssize(tasks) >= int64_t{4} * at::get_num_threads())
    return for_tasks(std::ssize(tasks), [&](int64_t task) { work(tasks[task].first, tasks[task].second); });
  for (const auto& [expert, picks] : tasks) work(expert, picks);
}

Tensor empty_rows(const Tensor& matrix, Picks picks) {
  return matrix.new_empty({std::ssize(picks), matrix.size(1)});
}

Tensor gather(const Tensor& matrix, Picks picks, const ExpertGroups& groups) {
  const int64_t picks_per_row = groups.picks.numel() / matrix.size(0);
  const int64_t bytes = matrix.size(1) * matrix.element_size();
  Tensor rows = empty_rows(matrix, picks);
  const char* from = pointer<char>(matrix);
  char* to = pointer<char>(rows);
  for (const int64_t pick : picks)
    std::memcpy(std::exchange(to, to + bytes), from + pick / picks_per_row * bytes, bytes);
  return rows;
}

void scatter(const Tensor& rows, Picks picks, const Tensor& matrix) {
  const int64_t bytes = matrix.size(1) * matrix.element_size();
  const char* from = pointer<char>(rows);
  char* to = pointer<char>(matrix);
  for (const int64_t pick : picks) std::memcpy(to + pick * bytes, std::exchange(from, from + bytes), bytes);
}

}  // namespace

void grouped_matmul(const Tensor& left, const Tensor& right, const ExpertGroups& groups, const Tensor& out,
                    Write write) {
  for_each_expert(groups, [&](int64_t expert, Picks picks) {
    const Tensor result = write == Write::add ? gather(out, picks, groups) : empty_rows(out, picks);
    expert_matmul(gather(left, picks, groups), right[expert], result, write);
    scatter(result, picks, out);
  });
}

void quantized_grouped_matmul(const Tensor& left, const QuantizedExperts& right, const ExpertGroups& groups,
                              const Tensor& out) {
  for_each_expert(groups, [&](int64_t expert, Picks picks) {
    const QuantizedMatrix weight = right.weights.share(expert, groups.experts());
    const Tensor result = empty_rows(out, picks);
    if (right.is_transposed) {
      ops::linear(Backend::cpu, gather(left, picks, groups), weight, {}, result);
    } else {
      ops::matmul(Backend::cpu, gather(left, picks, groups), weight, result, Write::replace);
    }
    scatter(result, picks, out);
  });
}

void grouped_weight_gradient(const Tensor& left, const Tensor& right, const ExpertGroups& groups,
                             const Tensor& sum) {
  for_each_expert(groups, [&](int64_t expert, Picks picks) {
    matmul(gather(left, picks, groups).t(), gather(right, picks, groups), sum[expert], Write::add);
  });
}

}  // namespace burnish::ops::cpu
