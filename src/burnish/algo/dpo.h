#pragma once

#include "burnish/algo/reference.h"
#include "burnish/train/algorithm.h"

namespace burnish {

struct DpoOptions : TrainingOptions {
  DpoOptions() { schedule.learning_rate = 1e-6; }

  ReferenceOptions reference;
  double beta = 0.1;
  std::vector<std::string> loss_type = {"sigmoid"};
  std::optional<std::vector<double>> loss_weights;
  double label_smoothing = 0;
  bool precompute_ref_log_probs = false;

  void visit(OptionVisitor& visit);
  void check() const;
};

/// Direct preference optimisation and its relatives.
std::unique_ptr<Algorithm> make_algorithm(const DpoOptions& options, const Models& models);

}  // namespace burnish
