#pragma once

#include "burnish/core/tensor.h"

namespace burnish::ops {

/// The generalised Jensen-Shannon divergence [tokens] between the softmaxes of a student's and a teacher's
/// logits, both [tokens, vocabulary] float32 and divided by the temperature. `beta` 0 gives KL(teacher ‖
/// student), and 1 gives KL(student ‖ teacher). It overwrites `teacher` with the derivative by `student`.
Tensor divergence(const Tensor& student, const Tensor& teacher, float temperature, float beta);

}  // namespace burnish::ops
