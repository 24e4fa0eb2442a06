#include "burnish/rollout/options.h"

namespace burnish {

void GenerationOptions::visit(OptionVisitor& visit) {
  visit("num_generations", num_generations);
  visit("max_completion_length", max_completion_length);
  visit("temperature", temperature);
  visit("top_k", top_k);
  visit("top_p", top_p);
  visit("min_p", min_p);
  visit("repetition_penalty", repetition_penalty);
  visit("stop_token_ids", stop_token_ids);
  visit("cuda_graphs", cuda_graphs);
}

void GenerationOptions::check() const {
  require_at_least("num_generations", num_generations, 1);
  require_at_least("max_completion_length", max_completion_length, 1);
  require_at_least("temperature", temperature, 0);
  require_between("top_p", top_p, 0, 1);
  require_between("min_p", min_p.value_or(0), 0, 1);
  require_positive("repetition_penalty", repetition_penalty);
}

ops::SamplingRule GenerationOptions::rule() const {
  return {.temperature = static_cast<float>(temperature),
          .top_k = std::max<int64_t>(top_k, 0),
          .top_p = static_cast<float>(top_p),
          .min_p = static_cast<float>(min_p.value_or(0)),
          .repetition_penalty = static_cast<float>(repetition_penalty)};
}

}  // namespace burnish
