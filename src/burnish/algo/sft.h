#pragma once

#include "burnish/algo/reference.h"
#include "burnish/train/algorithm.h"

namespace burnish {

struct SftOptions : TrainingOptions {
  std::string loss_type = "nll";  ///< Or "chunked_nll", which is the same here, or "dft".

  void visit(OptionVisitor& visit);
  void check() const;
};

/// Supervised fine-tuning: the mean negative log-likelihood of a step's marked tokens.
std::unique_ptr<Algorithm> make_algorithm(const SftOptions& options, const Models& models);

}  // namespace burnish
