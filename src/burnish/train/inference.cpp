#include "burnish/train/inference.h"

#include <numeric>

#include "burnish/train/model_runner.h"

namespace burnish {

Tensor logits(const Model& model, const Tokens& tokens) {
  require(!model.heads().is_classifier(), "A sequence classifier has no logits over tokens.");
  require(model.options().partition == Partition(),
          "A model that is sharded, offloaded or in a pipeline gives no logits.");
  model.weights().refresh();
  Sequence sequence{.tokens = tokens, .outputs = std::vector<int32_t>(tokens.size())};
  std::iota(sequence.outputs.begin(), sequence.outputs.end(), 0);
  const Batch batch = make_batch(model, {&sequence, 1}, pack({&sequence, 1}));
  Tensor result;
  const Readout readout = [&](int64_t /*micro_batch*/, const Tensor& hidden) {
    result = model.heads().logits(model.context(batch), hidden);
    return Tensor();
  };
  execute(scoring_program({.blocks = model.block_count()}), {model, {&batch, 1}, readout});
  return result;
}

Tensor classify(const Model& model, const std::vector<Tokens>& texts, const Mesh& mesh) {
  require(model.heads().has_values(), "The model is not a sequence classifier.");
  if (texts.empty()) return at::empty({0, model.options().num_labels}, at::kFloat);
  model.weights().refresh();
  std::vector<Sequence> sequences(texts.size());
  std::transform(texts.begin(), texts.end(), sequences.begin(),
                 [&](const Tokens& text) { return classifier_input(text, model.config().pad_token); });
  MemoryPlan plan = plan_memory({.models = {&model}}, {}, mesh);
  Profiler profiler(model.device());
  return ModelRunner(plan.limits, profiler, mesh).values(model, sequences);
}

Tensor log_probs(const Model& model, const std::vector<Sequence>& sequences, const MemoryOptions& memory) {
  model.weights().refresh();
  MemoryPlan plan = plan_memory({.models = {&model}}, memory, Mesh());
  Profiler profiler(model.device());
  return ModelRunner(plan.limits, profiler).score(model, sequences).log_probs;
}

std::vector<Episode> complete(const Model& model, const std::vector<Tokens>& prompts,
                              const InferenceOptions& options,
                              const std::function<void(int64_t episode, Token token)>& on_token,
                              const Mesh& mesh, std::span<const int64_t> images, Environment* environment,
                              std::span<const int64_t> rows) {
  const GenerationOptions& generation = options.generation;
  generation.check();
  if (prompts.empty()) return {};
  model.weights().refresh();
  const int64_t tokens = std::ssize(prompts) * generation.num_generations * generation.max_completion_length;
  MemoryPlan plan = plan_memory({.models = {&model}, .generated_tokens = tokens}, options.memory, mesh);
  Profiler profiler(model.device());
  std::vector<Episode> episodes;
  const auto work = [&] {
    episodes =
        generate({model, generation, plan.limits, profiler, /*tape=*/nullptr, mesh, on_token,
                  /*records_routing=*/false, environment},
                 prompts, purpose_key(options.seed, Purpose::evaluation), /*kept=*/nullptr, images, rows);
  };
  // A retry would stream the same tokens twice.
  on_token ? work() : ModelRunner(plan.limits, profiler, mesh).retry_on_oom(work);
  return episodes;
}

void smoke_test(const Model& model) {
  MemoryLimits limits{.micro_batch_tokens = 64, .head_chunk_tokens = 2, .recompute_all = true};
  Profiler profiler(at::kCPU);
  const Tokens prompt(ops::page_tokens + 1, 1);
  const std::vector<Sequence> pair{prompt_and_completion(prompt, {2, 3}),
                                   prompt_and_completion(prompt, {3, 2, 1})};
  for (const bool per_token : {true, false}) {
    const auto loss = [&](const TokenOutputs& outputs, const LossChunk& chunk) {
      const Tensor terms = outputs.log_probs + outputs.entropy;
      return (per_token ? terms : chunk.by_sequence.sum(terms).square()).sum();
    };
    ModelRunner(limits, profiler).run(model, pair, {.compute = loss, .per_token = per_token}, Mode::train);
  }

  Tape tape;
  tape.reserve(model, 2 * ops::page_tokens, std::numeric_limits<int64_t>::max());
  const ops::SamplingParams sampling{
      .temperature = 0.7F, .top_k = 3, .top_p = 0.9F, .min_p = 0.1F, .repetition_penalty = 1.1F};
  const DecodeContext context{model, sampling, model.make_cache(4), profiler, &tape, model.make_states(1)};
  const std::array rows{DecodeRow{.tokens = pair.front().tokens,
                                  .prefill_length = std::ssize(prompt),
                                  .pages = PageLists(model.cache_windows().size(), {1, 2, 3})}};
  DecodeStep(context, /*rows=*/2, /*table_width=*/3, /*use_graph=*/false).run(rows, /*steps=*/2);
}

}  // namespace burnish
