#pragma once

#include "burnish/core/archive.h"
#include "burnish/ops/adamw.h"
#include "burnish/sparse/clicks/options.h"

namespace burnish::sparse {

/// The dense part of a CTR model and its AdamW state, replicated on every rank. Each model's logit is the sum
/// of:
///
///   lr       a linear function of the dense features, and each slot's first-order weight;
///   fm       lr's terms, and the dot product of each pair of slots' vectors;
///   dnn      a ReLU network over the vectors and the dense features;
///   deepfm   fm's terms, and a network that also sees the first-order weights;
///   dcnv2    a linear function of the outputs of the network and of parallel full-rank cross layers.
class ClickModel {
 public:
  ClickModel(const ClickOptions& options, at::Device device);

  /// Computes logits [examples] from the pooled embeddings [examples, columns] and the dense features
  /// `dense_features` [examples, numerics]. Autograd accumulates the gradient in `weights().grad()`.
  Tensor logits(const Tensor& pooled, const Tensor& dense_features) const;

  /// All the weights, as one flat vector.
  const Tensor& weights() const { return weights_; }

  /// Named views of `weights()`. A layer's weight is [outputs, inputs].
  NamedTensors parameters() const;

  void update(const Tensor& gradient);

  void serialize_weights(const Archive& archive) const;
  void serialize_optimizer(const Archive& archive);

 private:
  struct Layer {
    std::string name;
    int64_t inputs;
    int64_t outputs;
  };

  Tensor by_slot(const Tensor& pooled) const;

  ClickOptions options_;
  ops::Backend backend_;
  std::vector<Layer> layers_;
  /// If the slots differ in width, the gather indices that pad them all to the widest.
  Tensor padding_;
  Tensor weights_;
  Tensor first_moment_;
  Tensor second_moment_;
  int64_t updates_ = 0;
};

}  // namespace burnish::sparse
