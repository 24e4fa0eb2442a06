#pragma once

#include <span>

#include "burnish/core/meter.h"
#include "burnish/core/random.h"
#include "burnish/parallel/mesh.h"
#include "burnish/program/limits.h"
#include "burnish/program/sequence.h"
#include "burnish/program/tape.h"
#include "burnish/train/objective.h"

namespace burnish {

enum class Mode { learn, evaluate };

/// An objective's value, and the scores that it saw. They are still on the device.
struct Outcome {
  Tensor loss;
  Scores scores;
};

Scores on_host(const Scores& scores);

/// Takes any number of sequences through a model: it cuts and packs them, and writes and executes the
/// program. It reads nothing from the device. A tape, where one is given, must be of the model's present
/// weights. All of a mesh's ranks make each call with the same sequences, and get the same result.
class Runner {
 public:
  Runner(Limits& limits, Meter& meter, Mesh mesh = {})
      : limits_(limits), meter_(meter), mesh_(std::move(mesh)) {}

  Scores score(const Model& model, std::span<const Sequence> sequences, float temperature = 1,
               Tape* tape = nullptr);

  /// Only `Scores::values`, which spares the language head.
  Tensor values(const Model& model, std::span<const Sequence> sequences, Tape* tape = nullptr);

  /// In `Mode::learn` it also adds the objective's gradients to the model's.
  Outcome run(const Model& model, std::span<const Sequence> sequences, const Objective& objective, Mode mode,
              Tape* tape = nullptr);

  /// Does `work`, and does it again under lower limits for as long as it runs out of memory. Each of the
  /// calls above does so by itself. If the work adds gradients to a `learner`, they must start at zero, as
  /// each retry's do.
  void retrying(const std::function<void()>& work, const Model* learner = nullptr);

  /// Dropout masks follow from this key, and from how many passes have learned since it was set.
  void set_dropout_key(RandomKey key) { dropout_key_ = key; }

  /// For a rollout to fill. Running out of memory empties it.
  Tape& tape() { return tape_; }

  const Limits& limits() const { return limits_; }
  Meter& meter() const { return meter_; }
  const Mesh& mesh() const { return mesh_; }

 private:
  Limits& limits_;
  Meter& meter_;
  Mesh mesh_;
  Tape tape_;
  RandomKey dropout_key_ = 0;
  bool is_retrying_ = false;
};

}  // namespace burnish
