#include "burnish/model/linear.h"

#include "burnish/ops/dropout.h"
#include "burnish/ops/matmul.h"

namespace burnish {
namespace {

using Adapter = Linear::Adapter;
using ops::Write;

Tensor columns_of(const Tensor& matrix, Range columns) {
  return columns.size() == matrix.size(1) ? matrix : matrix.narrow(1, columns.first, columns.size());
}

Tensor product(const BlockContext& context, const Tensor& left, const Tensor& right) {
  Tensor out = at::empty({left.size(0), right.size(1)}, left.options());
  ops::matmul(context.backend, left, right, out, Write::replace);
  return out;
}

bool drops(const Adapter& adapter, const Tensor& keys) {
  return adapter.dropout > 0 && keys.defined();
}

Tensor dropped(const BlockContext& context, const Adapter& adapter, const Tensor& values,
               const Tensor& keys) {
  if (!drops(adapter, keys)) return values;
  return ops::dropout(context.backend, values, keys, /*site=*/adapter.down.index, adapter.dropout);
}

/// [tokens, rank], scaled.
Tensor low_rank(const BlockContext& context, const Adapter& adapter, const Tensor& dropped_input) {
  return product(context, dropped_input, context.weights.compute(adapter.down).t()).mul_(adapter.scale);
}

Tensor low_rank_gradient(const BlockContext& context, const Adapter& adapter, const Tensor& gradient) {
  const Tensor up = context.weights.compute(adapter.up);
  return product(context, columns_of(gradient, adapter.columns), up).mul_(adapter.scale);
}

}  // namespace

Tensor Linear::forward(const BlockContext& context, const Tensor& input, const Tensor& keys) const {
  const Weights& weights = context.weights;
  Tensor output = at::empty({input.size(0), outputs}, input.options());
  for (const Piece& piece : pieces) {
    ops::linear(context.backend, input, weights.compute(piece.weight), weights.compute(piece.bias),
                columns_of(output, piece.columns));
  }
  for (const Adapter& adapter : adapters) {
    ops::matmul(context.backend, low_rank(context, adapter, dropped(context, adapter, input, keys)),
                weights.compute(adapter.up).t(), columns_of(output, adapter.columns), Write::add);
  }
  return output;
}

Tensor Linear::input_gradient(const BlockContext& context, const Tensor& gradient, const Tensor& keys) const {
  Tensor result = at::empty({gradient.size(0), inputs}, gradient.options());
  for (const Piece& piece : pieces) {
    ops::matmul(context.backend, columns_of(gradient, piece.columns), context.weights.compute(piece.weight),
                result, piece.columns.first == 0 ? Write::replace : Write::add);
  }
  for (const Adapter& adapter : adapters) {
    const Tensor low_rank_grad = low_rank_gradient(context, adapter, gradient);
    const Tensor down = context.weights.compute(adapter.down);
    if (drops(adapter, keys)) {
      result.add_(dropped(context, adapter, product(context, low_rank_grad, down), keys));
    } else {
      ops::matmul(context.backend, low_rank_grad, down, result, Write::add);
    }
  }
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
  for (const Adapter& adapter : adapters) {
    const Tensor dropped_input = dropped(context, adapter, input, keys);
    if (const Tensor sum = weights.gradient(adapter.up); sum.defined()) {
      ops::matmul(context.backend, columns_of(gradient, adapter.columns).t(),
                  low_rank(context, adapter, dropped_input), sum, Write::add);
    }
    if (const Tensor sum = weights.gradient(adapter.down); sum.defined()) {
      ops::matmul(context.backend, low_rank_gradient(context, adapter, gradient).t(), dropped_input, sum,
                  Write::add);
    }
  }
}

bool Linear::trains(const Weights& weights) const {
  const auto either = [&](Handle one, Handle other) { return weights.trains(one) || weights.trains(other); };
  return std::any_of(pieces.begin(), pieces.end(),
                     [&](const Piece& p) { return either(p.weight, p.bias); }) ||
         std::any_of(adapters.begin(), adapters.end(),
                     [&](const Adapter& a) { return either(a.down, a.up); });
}

}  // namespace burnish
