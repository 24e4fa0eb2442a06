#pragma once

#include <vector>

#include "burnish/core/range.h"
#include "burnish/model/block.h"

namespace burnish {

struct Dora;

/// One or more linear modules that read the same input, such as Q, K and V, with their LoRA adapters. Their
/// outputs are concatenated. `keys` [tokens] are the rows' dropout keys, or absent for no dropout.
struct Linear {
  /// What one matrix product computes: a quantised module, or adjacent ones that are all trained or all
  /// frozen.
  struct Piece {
    Range columns;
    Handle weight;
    Handle bias;
  };

  /// LoRA adapters that are trained alike, with their matrices stacked. Each adds
  /// scale * up(down(dropout(input))) to one module's columns.
  struct Adapters {
    std::vector<Range> columns;
    Handle down;  ///< [adapters * rank, inputs]
    Handle up;    ///< [the sum of their columns, rank]
    int64_t rank = 0;
    float scale = 1;
    float dropout = 0;
    int64_t first_dropout_site = 0;  ///< Each adapter has a mask of its own.

    int64_t size() const { return std::ssize(columns); }
  };

  int64_t inputs = 0;
  int64_t outputs = 0;
  std::vector<Piece> pieces;
  std::vector<Adapters> adapters;
  std::vector<std::shared_ptr<const Dora>> doras;  ///< Their columns are in no piece.
  BlockSizes sizes;

  /// [tokens, inputs] to [tokens, outputs], in the compute dtype.
  Tensor forward(const BlockContext& context, const Tensor& input, const Tensor& keys) const;
  Tensor input_gradient(const BlockContext& context, const Tensor& gradient, const Tensor& keys) const;
  void weight_gradient(const BlockContext& context, const Tensor& gradient, const Tensor& input,
                       const Tensor& keys) const;

  bool trains(const Weights& weights) const;
};

}  // namespace burnish
