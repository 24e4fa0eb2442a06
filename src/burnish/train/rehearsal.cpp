#include "burnish/train/rehearsal.h"

#include "burnish/rollout/decode_step.h"
#include "burnish/train/runner.h"

namespace burnish {

void rehearse(const Model& model) {
  Limits limits{.micro_batch_tokens = 64, .head_chunk_tokens = 2, .recompute_all = true};
  Meter meter(at::kCPU);
  const Tokens prompt(ops::page_tokens + 1, 1);
  const std::vector<Sequence> pair{continued(prompt, {2, 3}), continued(prompt, {3, 2, 1})};
  for (const bool per_token : {true, false}) {
    const auto loss = [&](const Scores& scores, const Part& part) {
      const Tensor terms = scores.log_probs + scores.entropy;
      return (per_token ? terms : part.by_sequence.sum(terms).square()).sum();
    };
    Runner(limits, meter).run(model, pair, {.loss = loss, .per_token = per_token}, Mode::learn);
  }

  Tape tape;
  tape.reserve(model, 2 * ops::page_tokens, std::numeric_limits<int64_t>::max());
  const ops::SamplingRule rule{
      .temperature = 0.7F, .top_k = 3, .top_p = 0.9F, .min_p = 0.1F, .repetition_penalty = 1.1F};
  const Decoding decoding{model, rule, make_cache(model, 4), meter, &tape};
  const std::array rows{DecodeRow{.prompt = prompt, .completion = {prompt.data(), 1}, .pages = {1, 2, 3}}};
  DecodeStep(decoding, /*rows=*/2, /*table_width=*/3, /*use_graph=*/false).run(rows, /*steps=*/2);
}

}  // namespace burnish
