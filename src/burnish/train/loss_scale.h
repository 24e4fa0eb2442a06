#pragma once

#include "burnish/core/archive.h"

namespace burnish {

/// The factor on the loss that keeps gradients within float16's range. It follows torch.amp.GradScaler.
struct LossScale {
  double value = 65536;
  int64_t good_steps = 0;

  /// Returns whether it was lowered, so that the step that overflowed is no sign of a fault.
  bool update(bool has_overflowed) {
    constexpr int64_t growth_interval = 2000;
    good_steps = has_overflowed ? 0 : (good_steps + 1) % growth_interval;
    if (!has_overflowed && good_steps == 0) value *= 2;
    if (!has_overflowed || value <= 1) return false;
    value /= 2;
    return true;
  }

  void serialize(const Archive& archive) {
    // A run may change to float16 when it resumes.
    if (archive.is_loading() && !archive.has("value")) return;
    archive.value("value", value);
    archive.value("good_steps", good_steps);
  }
};

}  // namespace burnish
