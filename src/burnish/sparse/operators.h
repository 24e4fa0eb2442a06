#pragma once

// The table's operators, which work on slots of equal width. Each has a plain definition, a CPU kernel and a
// CUDA kernel. The order of a sum never depends on the threads or on where a row is stored.

#include <vector>

#include "burnish/core/tensor.h"
#include "burnish/ops/backend.h"
#include "burnish/sparse/optimizer.h"

namespace burnish::sparse {

/// The unique keys of each slot, in no particular order within the slot.
struct UniqueKeys {
  Tensor keys;                  ///< [unique] int64, grouped by slot.
  std::vector<int64_t> starts;  ///< [slots + 1]: the offset of each slot's keys.
  Tensor index;                 ///< [keys] int32: each input key's index in `keys`.
};

/// A batch's keys as in torch.nn.EmbeddingBag: one bag for each slot and example, ordered by slot. Each bag
/// is pooled into one vector.
struct Bags {
  int64_t examples = 0;
  int64_t values = 0;           ///< The width of a pooled vector.
  bool mean_pooling = false;    ///< Mean pooling if true, and sum pooling otherwise.
  Tensor columns;               ///< [slots] int32: where each slot's values start in an example's output.
  Tensor offsets;               ///< [slots * examples + 1] int32. Absent if every bag has one key.
  Tensor index;                 ///< [keys] int32, as in `UniqueKeys`.
  std::vector<int64_t> starts;  ///< [slots + 1], as in `UniqueKeys`.

  int64_t slots() const { return std::ssize(starts) - 1; }
  int64_t num_unique() const { return starts.back(); }
};

/// The inputs of the backward pass.
struct PooledGradient {
  Tensor gradient;  ///< [examples, columns] float32: the gradient of the pooled output.
  Tensor clicks;    ///< [examples] float32. Optional.
  float scale = 1;  ///< Multiplies the gradient.
};

/// The rows that an optimizer step updates. `row_indices` has no duplicates.
struct UpdateTarget {
  OptimizerArgs args;
  Layout layout;
  Tensor rows;         ///< [rows, layout.size] int32. Most of the words hold floats.
  Tensor row_indices;  ///< [unique] int32: each key's row.
};

struct Operators {
  /// `bounds` splits `keys` [keys] int64 into ranges. Range i belongs to slot i % slots.
  UniqueKeys (*deduplicate)(const Tensor& keys, const std::vector<int64_t>& bounds, int64_t slots);

  /// Fills the bags' columns of `output`. A key's values are `source[row_indices[index]]`, where `source` is
  /// float32 [rows, bags.values] with any stride between rows.
  void (*pool)(const Bags& bags, const Tensor& source, const Tensor& row_indices, const Tensor& output);

  /// Sums each unique key's gradient, shows and clicks into [unique, bags.values + num_counts].
  Tensor (*merge_gradients)(const Bags& bags, const PooledGradient& grad_output);

  /// Takes one optimizer step from the result of `merge_gradients`, and updates the counts and admission.
  void (*update)(const UpdateTarget& target, const Tensor& sums);

  /// Fuses `merge_gradients` and `update`, like FBGEMM's fused backward pass.
  void (*backward_and_update)(const UpdateTarget& target, const Bags& bags,
                              const PooledGradient& grad_output);
};

extern const Operators plain_operators;
extern const Operators cpu_operators;
extern const Operators cuda_operators;

inline const Operators& operators_of(ops::Backend backend) {
  if (backend == ops::Backend::cpu) return cpu_operators;
  return backend == ops::Backend::cuda ? cuda_operators : plain_operators;
}

/// Returns null for an undefined tensor.
template <typename T>
T* data_of(const Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr<T>() : nullptr;
}

inline float* words_of(const Tensor& rows) {
  return reinterpret_cast<float*>(rows.data_ptr<int32_t>());
}

/// Returns the part of the rows that a model reads, as a float32 view [rows, layout.values()].
inline Tensor values_of(const Tensor& rows, const Layout& layout) {
  return rows.view(at::kFloat).narrow(1, layout.values_at, layout.values());
}

}  // namespace burnish::sparse
