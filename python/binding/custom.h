#pragma once

#include <pybind11/pybind11.h>

#include "burnish/algo/models.h"

namespace burnish {

/// Wraps an object with the `PolicyLoss` protocol of _engine.pyi, or None. It must outlive the result.
CustomSurrogate python_policy_loss(pybind11::handle object);

/// Likewise for an `AdvantageFunction`.
AdvantageFunction python_advantages(pybind11::handle object);

}  // namespace burnish
