#pragma once

#include <string>

#include "burnish/core/archive.h"

namespace burnish {

/// PyTorch's ReduceLROnPlateau, under its arguments' names.
struct Plateau {
  double learning_rate = 0;
  std::string mode = "min";
  std::string threshold_mode = "rel";
  double threshold = 1e-4;
  double factor = 0.1;
  double min_lr = 0;
  double eps = 1e-8;
  int64_t patience = 10;
  int64_t cooldown = 0;

  struct State {
    double scale = 1;  ///< Of the learning rate.
    bool has_best = false;
    double best = 0;
    int64_t waited = 0;
    int64_t cooling = 0;
  } state;

  void visit(OptionVisitor& visit);
  void check() const;

  /// Takes an evaluation's metric.
  void observe(double metric);
  void carry(const Archive& archive);
};

}  // namespace burnish
