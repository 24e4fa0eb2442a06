#pragma once

// The table's operators, for slots of one width. Each has a plain definition, a CPU kernel and a CUDA kernel.
// No sum's order depends on threads, or on where a row lies.

#include <vector>

#include "burnish/core/tensor.h"
#include "burnish/ops/backend.h"
#include "burnish/sparse/rule.h"

namespace burnish::sparse {

/// The different keys of each slot, in any order within a slot.
struct Distinct {
  Tensor keys;                  ///< [distinct] int64, slot by slot.
  std::vector<int64_t> starts;  ///< [slots + 1]: where each slot's begin.
  Tensor index;                 ///< [keys] int32: which of them each given key is.
};

/// A batch's keys: for each slot and then each example, a bag that is pooled into one vector.
struct Bags {
  int64_t examples = 0;
  int64_t values = 0;           ///< The floats that a bag pools to.
  bool takes_mean = false;      ///< Rather than the sum.
  Tensor columns;               ///< [slots] int32: where each slot's values start in an example's output.
  Tensor offsets;               ///< [slots * examples + 1] int32. Absent if every bag has one key.
  Tensor index;                 ///< [keys] int32, and
  std::vector<int64_t> starts;  ///< [slots + 1], both as in `Distinct`.

  int64_t slots() const { return std::ssize(starts) - 1; }
  int64_t distinct() const { return starts.back(); }
};

/// What a step learned.
struct Feedback {
  Tensor gradient;  ///< [examples, columns] float32, of the pooled output.
  Tensor clicks;    ///< [examples] float32. Optional.
  float scale = 1;  ///< Of the gradient.
};

/// The rows that a step changes. No two places are the same.
struct Target {
  Rule rule;
  Layout layout;
  Tensor rows;    ///< [rows, layout.size] int32, whose words are mostly floats.
  Tensor places;  ///< [distinct] int32: each key's row.
};

struct Operators {
  /// `keys` [keys] int64 is cut at `bounds` into runs, which belong to the slots in turn, again and again.
  Distinct (*deduplicate)(const Tensor& keys, const std::vector<int64_t>& bounds, int64_t slots);

  /// Fills the bags' columns of `output`. A key's values are `source[places[index]]`, where `source` is
  /// float32 [rows, bags.values] with any stride between rows.
  void (*pool)(const Bags& bags, const Tensor& source, const Tensor& places, const Tensor& output);

  /// [distinct, bags.values + counts]: each key's gradient, shows and clicks.
  Tensor (*merge)(const Bags& bags, const Feedback& feedback);

  /// One step of the optimizer, with counting and admission, from what `merge` gives.
  void (*update)(const Target& target, const Tensor& sums);

  /// `merge`, then `update`.
  void (*learn)(const Target& target, const Bags& bags, const Feedback& feedback);
};

extern const Operators plain_operators;
extern const Operators cpu_operators;
extern const Operators cuda_operators;

inline const Operators& operators_of(ops::Backend backend) {
  if (backend == ops::Backend::cpu) return cpu_operators;
  return backend == ops::Backend::cuda ? cuda_operators : plain_operators;
}

/// Null for an absent tensor.
template <typename T>
T* data_of(const Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr<T>() : nullptr;
}

inline float* words_of(const Tensor& rows) {
  return reinterpret_cast<float*>(rows.data_ptr<int32_t>());
}

/// The view [rows, layout.values()] float32 that a model reads.
inline Tensor values_of(const Tensor& rows, const Layout& layout) {
  return rows.view(at::kFloat).narrow(1, layout.values_at, layout.values());
}

}  // namespace burnish::sparse
