#pragma once

// The matrix products of a mixture of experts. Each token picks several experts, and pick number
// token * experts_per_token + i is its ith. Tensors stay in that order, and only the products sort them.
// The plain definitions read the groups on the host, so on a GPU they cannot be captured.

#include <functional>

#include "burnish/ops/matmul.h"

namespace burnish::ops {

/// The picks, sorted by expert. Both tensors are int64.
struct ExpertGroups {
  Tensor picks;    ///< [picks]
  Tensor offsets;  ///< [experts + 1]: where each expert's start.

  int64_t experts() const { return offsets.numel() - 1; }
};

/// `experts` [tokens, experts per token] int64 holds numbers below `count`.
ExpertGroups group_by_expert(const Tensor& experts, int64_t count);

/// out[pick] = left[pick] · right[its expert], or adds that.
///
/// `left` is [picks, inner], or [tokens, inner] if a token's picks all read the same row. `right` is
/// [experts, inner, columns], and one of its last two strides is 1. `out` is [picks, columns]. All are in the
/// compute dtype.
void grouped_matmul(Backend backend, const Tensor& left, const Tensor& right, const ExpertGroups& groups,
                    const Tensor& out, Write write);

/// sum[expert] += left[its picks]ᵀ · right[its picks], which is the gradient of an expert's matrix.
///
/// `left` and `right` each have a row for each pick or for each token. `sum` is [experts, left's width,
/// right's width] float32, and its last stride is 1.
void grouped_weight_gradient(Backend backend, const Tensor& left, const Tensor& right,
                             const ExpertGroups& groups, const Tensor& sum);

/// Checks the arguments of a product with matrices of the shape `right`.
void check_grouped_product(const Tensor& left, at::IntArrayRef right, const ExpertGroups& groups,
                           const Tensor& out);

namespace plain {

/// Calls `visit(expert, picks)` for each expert that has any.
void for_each_expert(const ExpertGroups& groups, const std::function<void(int64_t, const Tensor&)>& visit);

/// The rows that some picks read.
Tensor rows_of(const Tensor& matrix, const Tensor& picks, const ExpertGroups& groups);

}  // namespace plain
}  // namespace burnish::ops
