#pragma once

// The memory that a run holds throughout, and what to change if it is too much.

#include <string>

#include "burnish/model/options.h"
#include "burnish/model/weights.h"

namespace burnish {

struct StateBytes {
  int64_t weights = 0;
  int64_t gradients = 0;
  int64_t optimizer = 0;

  int64_t total() const { return weights + gradients + optimizer; }

  /// A phrase that gives each in GiB.
  std::string describe() const;
};

/// One rank's share of a model, in parameters.
struct ParameterCounts {
  int64_t trained = 0;
  int64_t frozen = 0;
  int64_t quantizable = 0;  ///< How many of those two are in the layers' matrices, on the native path.
  int64_t quantized_bytes = 0;
};

ParameterCounts count_parameters(const Weights& weights, bool is_native);

/// Estimates a model's state, as it is and with the options that save memory.
struct Footprint {
  Footprint(ParameterCounts parameter_counts, at::ScalarType compute_dtype, const ModelOptions& options);

  ParameterCounts counts;
  at::ScalarType dtype;
  bool has_master_copy;
  double optimizer_bytes_per_parameter;
  int64_t reference_bytes = 0;  ///< A copy of the model, which LoRA does without.

  StateBytes state() const;
  Footprint quantized() const;

  /// Names the changes with which it would fit, in order of their cost to speed and quality.
  std::string advice(int64_t available) const;

  /// Throws if the state exceeds the device's capacity.
  void require_fits(at::Device device) const;
};

}  // namespace burnish
