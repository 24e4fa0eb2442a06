#include "burnish/model/mlp.h"

#include <utility>

namespace burnish {
namespace {

/// The norm and the activation are cheap, so the backward pass recomputes their outputs.
struct MlpRecord final : Record {
  Tensor residual;         ///< The input.
  Tensor projected;        ///< [tokens, input projection's width] before the activation.
  Tensor unnormed_output;  ///< [tokens, hidden] if the output has a norm.

  // `input_gradient` saves these for `weight_gradient`, and releases `projected`.
  Tensor activated;  ///< Absent if nothing of the output projection trains.
  Tensor projected_gradient;
  Tensor output_gradient;

  Tensor& input() override { return residual; }
  std::vector<Tensor*> activations() override { return {&residual, &projected, &unnormed_output}; }
};

class Mlp final : public Block {
 public:
  Mlp(const MlpSpec& spec, BlockBuilder& builder)
      : rows_(builder.rows()),
        activation_(spec.activation),
        norm_(builder.norm(spec.norm, spec.input.inputs)),
        input_(builder.linear(spec.input)),
        output_(builder.linear(spec.output)),
        branch_(builder.branch(spec.branch)) {
    sizes_.input_bytes = input_.inputs * float_bytes;
    sizes_.record_bytes =
        sizes_.input_bytes + input_.outputs * builder.compute_bytes() + builder.record_bytes(branch_);
    sizes_ += input_.sizes;
    sizes_ += output_.sizes;
    sizes_.recompute_flops = branch_.norm.weight ? sizes_.forward_flops : input_.sizes.forward_flops;
  }

  std::unique_ptr<Record> make_record() const override { return std::make_unique<MlpRecord>(); }

  void recompute(const BlockContext& context, const Hidden& input, Record& saved) const override {
    auto& record = static_cast<MlpRecord&>(saved);
    project_input(context, input, record);
    if (branch_.norm.weight) record.unnormed_output = project_output(context, record);
  }

  Hidden forward(const BlockContext& context, const Hidden& input, Record& saved) const override {
    auto& record = static_cast<MlpRecord&>(saved);
    project_input(context, input, record);
    return {record.residual,
            branch_.forward(context, project_output(context, record), record.unnormed_output)};
  }

  Tensor input_gradient(const BlockContext& context, const Tensor& gradient, Record& saved) const override {
    auto& record = static_cast<MlpRecord&>(saved);
    const Tensor keys = dropout_keys(context);
    record.output_gradient = branch_.backward(context, gradient, record.unnormed_output);
    record.projected_gradient =
        activation_backward(context, output_.input_gradient(context, record.output_gradient, keys), record);
    return norm_.backward(context, input_.input_gradient(context, record.projected_gradient, keys), gradient,
                          record.residual);
  }

  void weight_gradient(const BlockContext& context, const Record& saved) const override {
    const auto& record = static_cast<const MlpRecord&>(saved);
    const Tensor keys = dropout_keys(context);
    if (output_.trains(context.weights)) {
      output_.weight_gradient(context, record.output_gradient, record.activated, keys);
    }
    if (input_.trains(context.weights)) {
      input_.weight_gradient(context, record.projected_gradient,
                             norm_.forward(context, {record.residual}).normed, keys);
    }
  }

 private:
  void project_input(const BlockContext& context, const Hidden& input, MlpRecord& record) const {
    const ops::NormOutput normed = norm_.forward(context, input);
    record.residual = normed.sum;
    record.projected = input_.forward(context, normed.normed, dropout_keys(context));
  }

  Tensor project_output(const BlockContext& context, const MlpRecord& record) const {
    return output_.forward(context, ops::activate(context.backend, activation_, record.projected),
                           dropout_keys(context));
  }

  /// If the output projection trains, the activation's output overwrites `gradient` in the same pass.
  Tensor activation_backward(const BlockContext& context, const Tensor& gradient, MlpRecord& record) const {
    if (output_.trains(context.weights)) record.activated = gradient;
    return ops::activate_backward(context.backend, activation_, gradient, std::exchange(record.projected, {}),
                                  record.activated);
  }

  Tensor dropout_keys(const BlockContext& context) const {
    return rows_.forward(context.batch, context.batch.dropout_keys);
  }

  RowSelection rows_;
  ops::Activation activation_;
  Norm norm_;
  Linear input_;
  Linear output_;
  BranchOutput branch_;
};

}  // namespace

std::unique_ptr<Block> make_block(const MlpSpec& spec, BlockBuilder& builder) {
  return std::make_unique<Mlp>(spec, builder);
}

}  // namespace burnish
