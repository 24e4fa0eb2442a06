#include "burnish/model/grouped_linear.h"

namespace burnish {
namespace {

using ops::Write;

/// Views of a stack as a matrix for each expert, and the products with them.
struct GroupedPass {
  const BlockContext& context;
  const GroupedLinear& linear;
  const ops::ExpertGroups& groups;

  Tensor by_expert(const Tensor& stack) const { return stack.unflatten(0, {linear.experts, -1}); }
  Tensor interleaved(const Tensor& stack) const {
    return stack.unflatten(0, {-1, linear.experts}).transpose(0, 1);
  }

  Tensor down() const { return by_expert(context.weights.compute(linear.down)); }
  Tensor up() const { return interleaved(context.weights.compute(linear.up)); }

  Tensor product(const Tensor& rows, const Tensor& matrices) const {
    Tensor out = rows.new_empty({groups.picks.numel(), matrices.size(2)});
    ops::grouped_matmul(context.backend, rows, matrices, groups, out, Write::replace);
    return out;
  }

  /// The product with the experts' own weights, or with their transposes.
  Tensor base_product(const Tensor& rows, bool is_transposed) const {
    const Matrix weight = context.weights.matrix(linear.weight);
    if (const auto* dense = std::get_if<Tensor>(&weight))
      return product(rows, is_transposed ? by_expert(*dense).mT() : by_expert(*dense));
    Tensor out = rows.new_empty({groups.picks.numel(), is_transposed ? linear.outputs : linear.inputs});
    ops::grouped_matmul(context.backend, rows, {std::get<ops::QuantizedMatrix>(weight), is_transposed},
                        groups, out);
    return out;
  }

  Tensor low_rank(const Tensor& input) const { return product(input, down().mT()).mul_(linear.scale); }
  Tensor low_rank_gradient(const Tensor& gradient) const {
    return product(gradient, up().mT()).mul_(linear.scale);
  }
};

}  // namespace

Tensor GroupedLinear::forward(const BlockContext& context, const Tensor& input,
                              const ops::ExpertGroups& groups) const {
  const GroupedPass pass{context, *this, groups};
  Tensor output = pass.base_product(input, /*is_transposed=*/true);
  if (down) ops::grouped_matmul(context.backend, pass.low_rank(input), pass.up(), groups, output, Write::add);
  return output;
}

Tensor GroupedLinear::input_gradient(const BlockContext& context, const Tensor& gradient,
                                     const ops::ExpertGroups& groups) const {
  const GroupedPass pass{context, *this, groups};
  Tensor result = pass.base_product(gradient, /*is_transposed=*/false);
  if (down)
    ops::grouped_matmul(context.backend, pass.low_rank_gradient(gradient), pass.down(), groups, result,
                        Write::add);
  return result;
}

void GroupedLinear::weight_gradient(const BlockContext& context, const Tensor& gradient, const Tensor& input,
                                    const ops::ExpertGroups& groups) const {
  const GroupedPass pass{context, *this, groups};
  if (const Tensor sum = context.weights.gradient(weight); sum.defined())
    ops::grouped_weight_gradient(context.backend, gradient, input, groups, pass.by_expert(sum));
  if (const Tensor sum = context.weights.gradient(down); sum.defined())
    ops::grouped_weight_gradient(context.backend, pass.low_rank_gradient(gradient), input, groups,
                                 pass.by_expert(sum));
  if (const Tensor sum = context.weights.gradient(up); sum.defined())
    ops::grouped_weight_gradient(context.backend, pass.low_rank(input), gradient, groups,
                                 pass.interleaved(sum));
}

}  // namespace burnish
