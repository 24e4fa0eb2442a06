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
  bool keep_episode_cache = true;
  std::set<int32_t> stop_token_ids;
  int64_t max_model_len = 0;
  void visit(OptionVisitor& visit) { BURNISH_VISIT(visit, num_generations, max_completion_length, temperature, top_k, top_p, min_p, repetition_penalty, cuda_graphs, keep_episode_cache, stop_token_ids, max_model_len); }
  void check() const;
};

}  // namespace burnish
