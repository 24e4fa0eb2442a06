#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "burnish/core/memory.h"
#include "burnish/core/slice.h"
#include "burnish/model/partition.h"
#include "burnish/ops/quantized.h"

namespace burnish {

/// Identifies a matrix or vector in `Weights`: one parameter, or several stacked. Blocks look tensors up by
/// handle at each use, because sharding replaces the buffers. A default handle gives an absent tensor.
struct Handle {
  int64_t index = -1;

  explicit operator bool() const { return index >= 0; }
};

/// A smaller parameter keeps float32 moments under 8-bit Adam, as in bitsandbytes.
inline constexpr int64_t min_8bit_elements = 4096;

/// Decides how a parameter is initialised and where it is saved. A language head counts as an embedding.
enum class Role {
  matrix,
  experts,
  embedding,
  norm_weight,
  bias,
  score_head,
  value_head,
  lora_down,
  lora_up,
  magnitude
};

/// One tensor, under its name in transformers or PEFT.
struct Parameter {
  std::string name;
  Role role = Role::matrix;
  int64_t rows = 0;
  int64_t columns = 0;      ///< 0 for a vector. A matrix is held as [out, in].
  bool transposed = false;  ///< Whether transformers holds it as [in, out].
  bool trainable = false;
  bool in_adapter = false;  ///< Whether an adapter's file holds it.

  std::optional<std::vector<int64_t>> module_shape;  ///< A shape of any rank, if it is not the matrix's own.

  /// Its LoRA adapter, whose parameters are `module` with .lora_A.weight and .lora_B.weight. That may be
  /// empty.
  struct Adapter {
    std::string module;
    double scale = 0;
  } adapter;

  ops::QuantizedLayout
      quantized;  ///< Of each of its parts, if it is quantised. It is then a stack by itself.

  // Its location, which `Weights::add` sets.
  Handle stack;
  int64_t first_row = 0;

  bool is_lora() const { return role == Role::lora_down || role == Role::lora_up || role == Role::magnitude; }
  bool is_quantized() const { return quantized.format.type != ops::QuantType::none; }

  /// How many equal shares of its rows are quantised apart: one for each matrix of each expert.
  int64_t matrices() const;

  /// Its elements or, if it is quantised, its bytes.
  int64_t stored_size() const {
    return is_quantized() ? rows / quantized.rows * quantized.bytes : rows * std::max<int64_t>(columns, 1);
  }

  /// The shape in transformers.
  std::vector<int64_t> shape() const;

  /// One of `count` equal shares of its rows, which is the parameter itself if there is only one.
  Parameter part(int64_t index, int64_t count) const;
};

/// A weight [outputs, inputs], for the operators that take either kind.
using Matrix = std::variant<Tensor, ops::QuantizedMatrix>;

/// Whether this rank stores a block. A pipeline's last rank has a copy of the embedding that its head is tied
/// to.
enum class Ownership { none, owner, tied_copy };

/// The full buffers that a block computes with, on the device. With sharding or offload they exist only while
/// gathered.
struct UnshardedBuffers {
  Tensor frozen;
  Tensor compute;
  Tensor gradient;
};

/// This rank's shard of a block's flat buffers. All but `frozen` hold the trained parameters, starting with
/// those that take weight decay.
struct BlockBuffers {
  Ownership ownership = Ownership::owner;
  int64_t frozen_size = 0;  ///< These two count the elements of all shards.
  int64_t trained_size = 0;

  Tensor frozen;   ///< In the compute dtype. The bytes of quantised matrices are here too.
  Tensor master;   ///< Float32 like the gradient, unless updates are rounded at random.
  Tensor compute;  ///< `master` itself if that has the compute dtype.
  Tensor gradient;
  int64_t decayed = 0;  ///< How many of the shard's elements take weight decay.

  mutable UnshardedBuffers unsharded;
};

/// All of a model's parameters, as views of its blocks' buffers. Add them, lay them out, then allocate.
class Weights {
 public:
  Weights(at::Device device, at::ScalarType dtype, at::ScalarType master_dtype, const Partition& partition)
      : device_(device), dtype_(dtype), master_dtype_(master_dtype), partition_(partition) {}

  /// Adds parameters as the consecutive rows of one tensor. They must agree in their columns and in whether
  /// they train.
  Handle add(int64_t block, std::vector<Parameter> stacked);

  /// Makes sure that there are `count` blocks, even if the last have no parameters.
  void reserve_blocks(int64_t count) { blocks_.resize(std::max<size_t>(blocks_.size(), count)); }

  /// Decides which blocks this rank stores, and where each parameter is in its block.
  void lay_out(const std::vector<Range>& stages, bool has_tied_head);

  /// Allocates this rank's buffers as zeros.
  void allocate();

  /// The first is only for what is never quantised.
  Tensor compute(Handle handle) const;
  Matrix matrix(Handle handle) const;

  /// Float32. Absent for what does not train.
  Tensor gradient(Handle handle) const;

  /// This rank's part of a parameter. It is a master weight if it trains, bytes if it is quantised, and
  /// otherwise in the compute dtype.
  Slice slice(const Parameter& parameter) const;

  /// Its part of a buffer that only trained parameters have, such as the gradient.
  Slice slice(const Parameter& parameter, Tensor BlockBuffers::*buffer) const;

  /// Its part of a tensor with the layout of its block's gradient, such as optimizer state.
  Slice slice(const Parameter& parameter, const Tensor& shard) const;

  /// Where a parameter that is not quantised starts in its block's unsharded buffer, and its elements there.
  int64_t offset_of(const Parameter& parameter) const;
  Tensor within(const Parameter& parameter, const Tensor& unsharded) const {
    return unsharded.narrow(0, offset_of(parameter), parameter.stored_size());
  }

  int64_t block_of(const Parameter& parameter) const { return stacks_[parameter.stack.index].block; }

  /// Views of a whole parameter and of its gradient, in transformers' shape, for a model that is not
  /// distributed. A frozen parameter has no gradient.
  Tensor value(const Parameter& parameter) const;
  Tensor gradient(const Parameter& parameter) const;

  /// Brings the compute copies up to date, after values were changed through their views.
  void refresh() const;

  void zero_gradients() const;

  /// A frozen snapshot. Buffers that are frozen already are shared, not copied.
  Weights frozen_copy() const;

  /// Whether the block has trained parameters, even if another rank stores it.
  bool trains(int64_t block) const { return !is_frozen_copy_ && blocks_[block].trained_size > 0; }
  bool trains(Handle handle) const { return handle && !is_frozen_copy_ && stacks_[handle.index].trainable; }

  /// Whether two ranks of a pipeline each have the embedding.
  bool has_tied_copy() const { return has_tied_copy_; }

  const std::vector<Parameter>& parameters() const { return parameters_; }
  const Parameter* find(const std::string& name) const;
  std::vector<BlockBuffers>& blocks() { return blocks_; }
  const std::vector<BlockBuffers>& blocks() const { return blocks_; }
  at::Device device() const { return device_; }
  at::Device storage_device() const {
    return partition_.offload && !device_.is_meta() ? at::Device(at::kCPU) : device_;
  }
  at::ScalarType dtype() const { return dtype_; }
  bool rounds_at_random() const { return master_dtype_ != at::kFloat; }
  bool is_frozen_copy() const { return is_frozen_copy_; }
  const Partition& partition() const { return partition_; }

  /// Whether a pass has added to the gradients since they were zeroed.
  mutable bool has_gradients = false;

  /// The factor on the gradients that passes add. In float16 the optimizer sets it.
  mutable double loss_scale = 1;

  /// What DoRA keeps from a prefill for the decode steps, by its magnitude's handle.
  mutable std::map<int64_t, Tensor> dora_scales;

 private:
  struct Stack {
    int64_t block = 0;
    bool trainable = false;
    int64_t rows = 0;
    int64_t columns = 0;
    int64_t offset = 0;
    int64_t size = 0;  ///< These two count the buffer's elements.
    ops::QuantizedLayout quantized;

    Tensor view(const Tensor& buffer) const;
  };

  void lay_out_block(int64_t block);
  void make_buffers(BlockBuffers& block) const;

  /// Places a block's matching stacks one after another from `offset`, and returns the end offset.
  int64_t place(int64_t block, bool trainable, bool matrices, int64_t offset);

  at::Device device_;
  at::ScalarType dtype_;
  at::ScalarType master_dtype_;
  Partition partition_;
  bool is_frozen_copy_ = false;
  bool has_tied_copy_ = false;
  std::vector<Stack> stacks_;
  std::vector<Parameter> parameters_;
  std::map<std::string, size_t> by_name_;
  std::vector<BlockBuffers> blocks_;
};

}  // namespace burnish
