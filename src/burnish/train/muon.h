#pragma once

#include "burnish/parallel/mesh.h"

namespace burnish {

/// Whether Muon updates a parameter: a matrix of the layers or of an adapter, or a stack of experts'
/// matrices.
bool takes_muon(const Model& model, const Parameter& parameter);

struct MuonMatrix {
  const Parameter* parameter;
  Tensor momentum;  ///< Of this rank's part.
};

struct MuonStep {
  double learning_rate = 0;
  double weight_decay = 0;
  double gradient_scale = 1;
};

/// Takes one step of torch.optim.Muon with `adjust_lr_fn="match_rms_adamw"` on some matrices of one block,
/// and zeroes their gradients. All the ranks that shard the block must call it, since it needs whole
/// matrices.
void muon(const Model& model, const std::vector<MuonMatrix>& matrices, const MuonStep& step,
          const Mesh& mesh);

}  // namespace burnish
