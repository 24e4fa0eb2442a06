#pragma once

#include "burnish/algo/models.h"
#include "burnish/train/algorithm.h"

namespace burnish {

/// On-policy distillation: the student samples, and learns the distribution of `models.teachers` at each
/// token.
std::unique_ptr<Algorithm> make_algorithm(const DistillationOptions& options, const Models& models);

}  // namespace burnish
