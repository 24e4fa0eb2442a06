#include "burnish/model/linear.h"

#include "burnish/model/dora.h"
#include "burnish/ops/dropout.h"
#include "burnish/ops/lora.h"
#include "burnish/ops/matmul.h"

namespace burnish {
namespace {

using ops::Write;

Tensor columns_of(const Tensor& matrix, Range columns) {
  return columns.size() == matrix.size(1) ? matrix : matrix.narrow(1, columns.first, columns.size());
}

/// The forward and backward passes of stacked adapters, for one batch.
class AdapterPass {
 public:
  AdapterPass(const BlockContext& context, const Linear::Adapters& adapters, const Tensor& keys)
      : context_(context),
        adapters_(adapters),
        keys_(adapters.dropout > 0 ? keys : Tensor()),
        down_(context.weights.compute(adapters.down)),
        up_(context.weights.compute(adapters.up)) {}

  void add_output(const Tensor& input, const Tensor& output) const {
    const Tensor low_rank = empty_low_rank(input);
    for_each_mask([&](int64_t mask, Range ranks) { shrink(dropped(mask, input), ranks, low_rank); });
    ops::lora_expand(context_.backend, low_rank, up_, adapters_.columns, adapters_.scale, output);
  }

  void add_input_gradient(const Tensor& gradient, const Tensor& result) const {
    const Tensor low_rank_grad = low_rank_gradient(gradient);
    if (!keys_.defined()) return ops::matmul(context_.backend, low_rank_grad, down_, result, Write::add);
    const Tensor part = at::empty_like(result);
    for_each_mask([&](int64_t mask, Range ranks) {
      ops::matmul(context_.backend, columns_of(low_rank_grad, ranks), ranks.of(down_), part, Write::replace);
      result.add_(dropped(mask, part));
    });
  }

  void add_weight_gradients(const Tensor& gradient, const Tensor& input) const {
    const Tensor down_sum = context_.weights.gradient(adapters_.down);
    const Tensor up_sum = context_.weights.gradient(adapters_.up);
    if (!down_sum.defined() && !up_sum.defined()) return;
    const Tensor low_rank = empty_low_rank(input);
    const Tensor low_rank_grad = down_sum.defined() ? low_rank_gradient(gradient) : Tensor();
    for_each_mask([&](int64_t mask, Range ranks) {
      const Tensor kept = dropped(mask, input);
      if (up_sum.defined()) shrink(kept, ranks, low_rank);
      if (down_sum.defined())
        ops::matmul(context_.backend, columns_of(low_rank_grad, ranks).t(), kept, ranks.of(down_sum),
                    Write::add);
    });
    if (!up_sum.defined()) return;
    low_rank.mul_(adapters_.scale);
    for_each_adapter([&](Range columns, Range rows, Range ranks) {
      ops::matmul(context_.backend, columns_of(gradient, columns).t(), columns_of(low_rank, ranks),
                  rows.of(up_sum), Write::add);
    });
  }

 private:
  Range ranks_of(int64_t adapter) const { return Range{0, adapters_.rank}.shifted(adapter * adapters_.rank); }

  /// Visits the rows of `down` that read the same input: all at once, or with dropout one adapter's at a
  /// time.
  template <typename Visit>
  void for_each_mask(Visit visit) const {
    if (!keys_.defined()) return visit(0, Range{0, down_.size(0)});
    for (int64_t adapter = 0; adapter < adapters_.size(); ++adapter) visit(adapter, ranks_of(adapter));
  }

  /// Visits each adapter's columns of the output, its rows of `up`, and its rows of `down`.
  template <typename Visit>
  void for_each_adapter(Visit visit) const {
    Range rows;
    for (int64_t adapter = 0; adapter < adapters_.size(); ++adapter) {
      rows = {rows.end, rows.end + adapters_.columns[adapter].size()};
      visit(adapters_.columns[adapter], rows, ranks_of(adapter));
    }
  }

  Tensor dropped(int64_t mask, const Tensor& values) const {
    if (!keys_.defined()) return values;
    return ops::dropout(context_.backend, values, keys_, adapters_.first_dropout_site + mask,
                        adapters_.dropout);
  }

  Tensor empty_low_rank(const Tensor& rows) const { return rows.new_empty({rows.size(0), down_.size(0)}); }

  void shrink(const Tensor& input, Range ranks, const Tensor& low_rank) const {
    ops::matmul(context_.backend, input, ranks.of(down_).t(), columns_of(low_rank, ranks), Write::replace);
  }

  Tensor low_rank_gradient(const Tensor& gradient) const {
    const Tensor result = empty_low_rank(gradient);
    for_each_adapter([&](Range columns, Range rows, Range ranks) {
      ops::matmul(context_.backend, columns_of(gradient, columns), rows.of(up_), columns_of(result, ranks),
                  Write::replace);
    });
    return result.mul_(adapters_.scale);
  }

  const BlockContext& context_;
  const Linear::Adapters& adapters_;
  Tensor keys_;  ///< Absent if nothing is dropped.
  Tensor down_;
  Tensor up_;
};

}  // namespace

Tensor Linear::forward(const BlockContext& context, const Tensor& input, const Tensor& keys) const {
  const Weights& weights = context.weights;
  Tensor output = at::empty({input.size(0), outputs}, input.options());
  for (const Piece& piece : pieces) {
    const auto multiply = [&](const auto& weight) {
      ops::linear(context.backend, input, weight, weights.compute(piece.bias),
                  columns_of(output, piece.columns));
    };
    std::visit(multiply, weights.matrix(piece.weight));
  }
  for (const auto& dora : doras) columns_of(output, dora->columns).copy_(dora->forward(context, input, keys));
  for (const Adapters& stack : adapters) AdapterPass(context, stack, keys).add_output(input, output);
  return output;
}

Tensor Linear::input_gradient(const BlockContext& context, const Tensor& gradient, const Tensor& keys) const {
  Tensor result = at::empty({gradient.size(0), inputs}, gradient.options());
  if (pieces.empty()) result.zero_();
  for (const Piece& piece : pieces) {
    const auto multiply = [&](const auto& weight) {
      ops::matmul(context.backend, columns_of(gradient, piece.columns), weight, result,
                  &piece == pieces.data() ? Write::replace : Write::add);
    };
    std::visit(multiply, context.weights.matrix(piece.weight));
  }
  for (const auto& dora : doras)
    result.add_(dora->input_gradient(context, columns_of(gradient, dora->columns), keys));
  for (const Adapters& stack : adapters)
    AdapterPass(context, stack, keys).add_input_gradient(gradient, result);
  return result;
}

void Linear::weight_gradient(const BlockContext& context, const Tensor& gradient, const Tensor& input,
                             const Tensor& keys) const {
  const Weights& weights = context.weights;
  for (const Piece& piece : pieces) {
    const Tensor piece_gradient = columns_of(gradient, piece.columns);
    if (const Tensor sum = weights.gradient(piece.weight); sum.defined()) {
      ops::matmul(context.backend, piece_gradient.t(), input, sum, Write::add);
    }
    if (const Tensor sum = weights.gradient(piece.bias); sum.defined())
      sum.add_(piece_gradient.sum(0, false, at::kFloat));
  }
  for (const auto& dora : doras)
    dora->weight_gradient(context, columns_of(gradient, dora->columns), input, keys);
  for (const Adapters& stack : adapters)
    AdapterPass(context, stack, keys).add_weight_gradients(gradient, input);
}

bool Linear::trains(const Weights& weights) const {
  const auto either = [&](Handle one, Handle other) { return weights.trains(one) || weights.trains(other); };
  return std::any_of(pieces.begin(), pieces.end(),
                     [&](const Piece& p) { return either(p.weight, p.bias); }) ||
         std::any_of(adapters.begin(), adapters.end(),
                     [&](const Adapters& a) { return either(a.down, a.up); }) ||
         std::any_of(doras.begin(), doras.end(), [&](const auto& dora) { return dora->trains(weights); });
}

}  // namespace burnish
