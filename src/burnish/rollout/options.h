#pragma once

#include <optional>
#include <set>

#include "burnish/core/options.h"
#include "burnish/ops/sampler.h"
#include "burnish/program/sequence.h"

namespace burnish {

struct GenerationOptions {
  int64_t num_generations = 8;
  int64_t max_completion_length = 512;
  double temperature = 1;  ///< 0 is greedy.
  int64_t top_k = 0;       ///< 0 or less keeps all.
  double top_p = 1;
  std::optional<double> min_p;
  double repetition_penalty = 1;
  std::set<Token> stop_token_ids;
  bool cuda_graphs = true;

  void visit(OptionVisitor& visit);
  void check() const;

  ops::SamplingRule rule() const;
};

}  // namespace burnish
