#include "burnish/train/muon.h"

#include <cmath>

namespace burnish {
namespace {

constexpr double momentum = 0.95;

/// Five Newton-Schulz iterations on each of the matrices [count, rows, columns], which bring their singular
/// values near 1.
Tensor orthogonalize(const Tensor& matrices, at::ScalarType dtype) {
  const bool is_tall = matrices.size(1) > matrices.size(2);
  Tensor wide = (is_tall ? matrices.mT() : matrices).to(dtype);
  wide = wide / wide.norm(2, {1, 2}, /*keepdim=*/true).clamp_min(1e-7);
  for (int iteration = 0; iteration < 5; ++iteration) {
    const Tensor gram = wide.bmm(wide.mT());
    wide = at::baddbmm(wide, at::baddbmm(gram, gram, gram, -4.775, 2.0315), wide, 3.4445);
  }
  return is_tall ? wide.mT() : wide;
}

}  // namespace

bool takes_muon(const Model& model, const Parameter& parameter) {
  const size_t dimensions = parameter.shape().size();
  if (parameter.role == Role::experts || parameter.is_lora()) return dimensions > 1;
  // Block 0 of a native model has only the tables of tokens and positions.
  return parameter.role == Role::matrix && dimensions == 2 &&
         (model.module() || model.weights().block_of(parameter) > 0);
}

void muon(const Model& model, const std::vector<MuonMatrix>& matrices, const MuonStep& step,
          const Mesh& mesh) {
  const Weights& weights = model.weights();
  const BlockBuffers& block = weights.blocks()[weights.block_of(*matrices.front().parameter)];
  // Nesterov's update takes the gradient's place.
  for (const MuonMatrix& matrix : matrices) {
    const Tensor gradient = weights.slice(*matrix.parameter, block.gradient).values.mul_(step.gradient_scale);
    gradient.lerp_(matrix.momentum.lerp_(gradient, 1 - momentum), momentum);
  }
  Tensor updates = block.gradient;
  if (weights.partition().needs_gather()) {
    updates = at::empty({block.trained_size}, at::device(model.device()).dtype(at::kFloat));
    updates.view({mesh.shard_group.size(), -1})[mesh.shard_group.rank()].copy_(block.gradient);
    mesh.shard_group.all_gather(updates, "gathering Muon's updates").wait();
  }
  for (const MuonMatrix& matrix : matrices) {
    const Parameter& parameter = *matrix.parameter;
    const Slice local = weights.slice(parameter);
    if (local.values.numel() == 0) continue;
    const std::vector<int64_t> shape = parameter.shape();
    const int64_t rows = shape.size() == 3 ? shape[1] : parameter.rows;
    const int64_t columns = shape.size() == 3 ? shape[2] : parameter.stored_size() / rows;
    const Tensor update = orthogonalize(weights.within(parameter, updates).view({-1, rows, columns}),
                                        weights.dtype() == at::kBFloat16 ? at::kBFloat16 : at::kFloat);
    const Tensor own =
        update.flatten().narrow(0, local.first, local.values.numel()).to(local.values.device());
    // This factor gives the update about the size of AdamW's, so one learning rate serves both.
    const double factor = 0.2 * std::sqrt(std::max(rows, columns));
    local.values.mul_(1 - step.learning_rate * step.weight_decay).add_(own, -step.learning_rate * factor);
    if (!block.compute.is_same(block.master))
      weights.slice(parameter, block.compute).values.copy_(local.values);
    weights.slice(parameter, block.gradient).values.zero_();
  }
}

}  // namespace burnish
