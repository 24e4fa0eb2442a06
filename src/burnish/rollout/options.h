// Generated from python/burnish/configs by `make options`. Do not edit.
// docs/options.md describes each option.
// clang-format off
#pragma once

#include "burnish/core/options.h"

namespace burnish {

struct GenerationOptions {
  int64_t num_generations = 8;
  int64_t max_completion_length = 512;
  double temperature = 1.0;
  int64_t top_k = 0;
  double top_p = 1.0;
  std::optional<double> min_p;
  double repetition_penalty = 1.0;
  bool cuda_graphs = true;
  std::set<int32_t> stop_token_ids;
  void visit(OptionVisitor& visit) { BURNISH_VISIT(visit, num_generations, max_completion_length, temperature, top_k, top_p, min_p, repetition_penalty, cuda_graphs, stop_token_ids); }
  void check() const;
};

}  // namespace burnish
