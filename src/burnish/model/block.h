#pragma once

#include <array>
#include <memory>
#include <vector>

#include "burnish/model/batch.h"
#include "burnish/model/weights.h"

namespace burnish {

/// The arguments that every method of a block needs.
struct BlockContext {
  const Weights& weights;
  ops::Backend backend;
  const Batch& batch;
};

/// The hidden state between blocks. It is residual + delta, which the next norm adds as it reads them.
struct Hidden {
  Tensor residual;  ///< [tokens, hidden] float32
  Tensor delta;     ///< [tokens, hidden] in the compute dtype, or absent.
};

/// What a block's forward pass saves for its backward pass. Each kind of block has its own subclass.
class Record {
 public:
  virtual ~Record() = default;

  /// The block's input [tokens, hidden] in float32, from which the rest can be recomputed.
  virtual Tensor& input() = 0;

  /// All the tensors that `forward` may save, starting with the input. Each has a row for each token, so the
  /// tape can store them during generation and restore them in another order for training.
  virtual std::vector<Tensor*> activations() { return {&input()}; }
};

/// A block's memory and FLOPs for each token. Code outside model/ knows a block's shape only through these.
struct BlockSizes {
  int64_t input_bytes = 0;
  int64_t record_bytes = 0;  ///< Including the input.
  int64_t cache_bytes = 0;
  int64_t cache_window = 0;              ///< How many of the latest tokens the cache must hold, or 0 for all.
  std::array<int64_t, 2> cache_shape{};  ///< Its heads and their width.
  int64_t state_bytes = 0;  ///< Of a recurrent layer's cache, for each sequence and not for each token.

  // These count matrix products with weights, and leave out attention's own.
  int64_t base_flops = 0;     ///< Of a forward pass without LoRA adapters.
  int64_t forward_flops = 0;  ///< The input gradient takes as many.
  int64_t recompute_flops = 0;
  int64_t weight_gradient_flops = 0;
  std::array<int64_t, 2> largest_matrix{};  ///< Its shape, [out, in].

  /// Adds a part that runs after what is counted so far.
  BlockSizes& operator+=(const BlockSizes& next);

  /// The sizes of this part run several times in a row.
  BlockSizes repeated(int64_t times) const;
};

/// A part of the decoder with a hand-written backward pass. It holds handles to its weights, and adds their
/// gradients into float32 buffers. A block's methods accept only the records that it made.
class Block {
 public:
  virtual ~Block() = default;

  virtual BlockSizes sizes() const { return sizes_; }
  virtual std::unique_ptr<Record> make_record() const = 0;

  /// These allocate a cache for generation, if the block needs one of that kind.
  virtual ops::LayerCache make_cache(const Weights& /*weights*/, int64_t /*pages*/) const { return {}; }
  virtual RecurrentCache make_states(const Weights& /*weights*/, int64_t /*slots*/) const { return {}; }

  virtual Hidden forward(const BlockContext& context, const Hidden& input, Record& record) const = 0;

  /// Fills the record as `forward` does, but may skip the work that only the output needs.
  virtual void recompute(const BlockContext& context, const Hidden& input, Record& record) const {
    forward(context, input, record);
  }

  /// Returns the input's gradient from the output's, both [tokens, hidden] float32. It also adds the norms'
  /// weight gradients, which cost nothing extra here.
  virtual Tensor input_gradient(const BlockContext& context, const Tensor& gradient,
                                Record& record) const = 0;

  /// Adds the other weights' gradients. It may run at any time after `input_gradient`.
  virtual void weight_gradient(const BlockContext& context, const Record& record) const = 0;

 protected:
  BlockSizes sizes_;
};

/// Selects the rows that a layer computes once its tokens have been mixed. That is all of them, except in the
/// last layer, whose results no token attends to. It computes only the batch's output rows.
struct RowSelection {
  bool outputs_only = false;

  /// An absent tensor stays absent.
  Tensor forward(const Batch& batch, const Tensor& tensor) const;
  Tensor backward(const Batch& batch, const Tensor& gradient) const;
};

}  // namespace burnish
