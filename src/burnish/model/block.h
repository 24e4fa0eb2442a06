#pragma once

#include <array>

#include "burnish/model/batch.h"
#include "burnish/model/weights.h"

namespace burnish {

/// What a block works with.
struct BlockContext {
  const Weights& weights;
  ops::Backend backend;
  const Batch& batch;
};

/// What passes between blocks: residual + delta, left unsummed because the next norm adds them as it reads.
struct Hidden {
  Tensor residual;  ///< [tokens, hidden] float32
  Tensor delta;     ///< [tokens, hidden] in the compute dtype, or absent.
};

/// What a block's forward pass leaves for its backward pass. Every tensor is token-major, so records from
/// training, recomputation and decoding can be mixed row by row. Norms and the activation are cheap, and are
/// computed again instead of kept.
struct Record {
  Tensor input;        ///< [tokens, hidden] float32. The rest can be recomputed from it.
  Tensor unnormed;     ///< [tokens, query and key widths], in a model that norms them.
  Tensor qkv;          ///< [tokens, qkv width], turned.
  Tensor attended;     ///< [tokens, query width]
  Tensor log_sum_exp;  ///< [tokens, query heads] float32
  Tensor middle;       ///< [tokens, hidden] float32: the stream after attention.
  Tensor mlp_input;    ///< [tokens, MLP input width]

  // Left by `input_gradient` for `weight_gradient`: the gradients of the matrix products' outputs.
  Tensor qkv_gradient;
  Tensor middle_gradient;
  Tensor mlp_input_gradient;
  Tensor output_gradient;
};

/// The members that a forward pass fills.
inline constexpr std::array activation_fields{&Record::input,    &Record::unnormed,    &Record::qkv,
                                              &Record::attended, &Record::log_sum_exp, &Record::middle,
                                              &Record::mlp_input};

/// A stage of the decoder. It holds only handles, uses no autograd, and adds its gradients into float32.
class Block {
 public:
  virtual ~Block() = default;

  virtual Hidden forward(const BlockContext& context, const Hidden& input, Record& record) const = 0;

  /// Fills the rest of a record from its input. Only a layer's has more.
  virtual void recompute(const BlockContext& /*context*/, Record& /*record*/) const {}

  /// From the gradient of the output to that of the input, [tokens, hidden] float32. It also adds the norms'
  /// gradients, which cost nothing more here.
  virtual Tensor input_gradient(const BlockContext& context, const Tensor& gradient,
                                Record& record) const = 0;

  /// Adds the other weights' gradients. It may run any time after `input_gradient`.
  virtual void weight_gradient(const BlockContext& context, const Record& record) const = 0;
};

}  // namespace burnish
