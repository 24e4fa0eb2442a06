#pragma once

#include <span>

#include "burnish/core/profiler.h"
#include "burnish/program/planner.h"
#include "burnish/rollout/session.h"
#include "burnish/train/loss.h"

namespace burnish {

enum class Mode { train, evaluate };

/// A pass's results, on the device.
struct ModelOutput {
  Tensor loss;
  TokenOutputs outputs;
  Tensor aux_loss;  ///< The experts' balance loss, as a mean over the batches. Absent if there is none.

  /// `loss` and any `aux_loss`. It waits for the device.
  Metrics metrics() const;
};

/// What a pass computes from the final hidden state.
struct Readouts {
  bool language_head = false;
  int64_t state_width = 0;  ///< If it is above 0, the state itself is returned, as the values.
};

/// Runs any number of sequences through a model, in micro-batches, without reading from the device. All ranks
/// of the mesh make each call with the same sequences, and get the same result. A tape must have been filled
/// with the model's present weights.
class ModelRunner {
 public:
  ModelRunner(MemoryLimits& limits, Profiler& profiler, Mesh mesh = {})
      : limits_(limits), profiler_(profiler), mesh_(std::move(mesh)) {}

  /// A forward pass.
  TokenOutputs score(const Model& model, std::span<const Sequence> sequences, float temperature = 1);

  /// A forward pass that skips the language head, and returns `TokenOutputs::values`.
  Tensor values(const Model& model, std::span<const Sequence> sequences, Tape* tape = nullptr);

  /// A forward pass that stops before the heads, and returns their input [outputs, width] in float32.
  Tensor states(const Model& model, std::span<const Sequence> sequences, int64_t width);

  /// Computes the loss. In `Mode::train` it also adds the loss's gradients to the model's.
  ModelOutput run(const Model& model, std::span<const Sequence> sequences, const Loss& loss, Mode mode,
                  Tape* tape = nullptr);

  /// Runs `work`, and retries it with lower limits while it runs out of memory. The calls above use this
  /// themselves. A retry zeroes the gradients of `trained`, so they must also be zero at the start.
  void retry_on_oom(const std::function<void()>& work, const Model* trained = nullptr);

  /// Dropout masks depend on this key, and on the number of training passes since it was set.
  void set_dropout_key(RandomKey key) { dropout_key_ = key; }

  /// The tape for a rollout to fill, and the session that the last rollout left. Both are kept between steps
  /// only to save time, and running out of memory releases them.
  Tape& tape() { return tape_; }
  std::unique_ptr<GenerationSession>& session() { return session_; }
  void release_rollout_memory();

  const MemoryLimits& limits() const { return limits_; }
  Profiler& profiler() const { return profiler_; }
  const Mesh& mesh() const { return mesh_; }

 private:
  ModelOutput run_pass(const Model& model, PassRequest request, const Loss& loss, Readouts readouts);

  MemoryLimits& limits_;
  Profiler& profiler_;
  Mesh mesh_;
  Tape tape_;
  std::unique_ptr<GenerationSession> session_;
  RandomKey dropout_key_ = 0;
  bool is_retrying_ = false;
};

}  // namespace burnish
