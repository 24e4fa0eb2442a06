#include "burnish/train/inference.h"

#include <numeric>

#include "burnish/program/executor.h"
#include "burnish/program/packing.h"
#include "burnish/train/runner.h"

namespace burnish {

Tensor logits(const Model& model, const Tokens& tokens) {
  require(static_cast<bool>(model.heads().language()), "A sequence classifier has no logits over tokens.");
  require(model.options().partition == Partition(),
          "A model that is sharded, offloaded or in a pipeline gives no logits.");
  model.weights().refresh();
  Sequence sequence{.tokens = tokens, .outputs = std::vector<int32_t>(tokens.size())};
  std::iota(sequence.outputs.begin(), sequence.outputs.end(), 0);
  const Batch batch = make_batch(model, pack({&sequence, 1}));
  Tensor found;
  const Readout readout = [&](int64_t /*micro_batch*/, const Tensor& state) {
    found = model.heads().logits(model.context(batch), state);
    return Tensor();
  };
  execute(scoring_program({.blocks = model.block_count()}), std::array{Pass{model, {&batch, 1}, readout}});
  return found;
}

Tensor classify(const Model& model, const std::vector<Tokens>& texts, const Mesh& mesh) {
  require(model.heads().has_values(), "The model is not a sequence classifier.");
  if (texts.empty()) return at::empty({0, model.options().num_labels}, at::kFloat);
  model.weights().refresh();
  std::vector<Sequence> sequences(texts.size());
  std::transform(texts.begin(), texts.end(), sequences.begin(),
                 [&](const Tokens& text) { return classified(text, model.config().pad_token); });
  MemoryPlan plan = plan_memory({.models = {&model}, .trains = false}, {}, mesh);
  Meter meter(model.device());
  return Runner(plan.limits, meter, mesh).values(model, sequences);
}

void InferenceOptions::visit(OptionVisitor& visit) {
  generation.visit(visit);
  memory.visit(visit);
  visit("seed", seed);
}

std::vector<Completion> complete(const Model& model, const std::vector<Tokens>& prompts,
                                 const InferenceOptions& options,
                                 const std::function<void(int64_t completion, Token token)>& on_token,
                                 const Mesh& mesh) {
  const GenerationOptions& generation = options.generation;
  generation.check();
  if (prompts.empty()) return {};
  model.weights().refresh();
  const int64_t tokens = std::ssize(prompts) * generation.num_generations * generation.max_completion_length;
  MemoryPlan plan =
      plan_memory({.models = {&model}, .trains = false, .generated_tokens = tokens}, options.memory, mesh);
  Meter meter(model.device());
  const Rollout rollout{
      model,   generation, plan.limits, meter, purpose_key(options.seed, Purpose::evaluation),
      nullptr, mesh,       on_token};
  // A retry would tell the tokens again.
  if (on_token) return generate(rollout, prompts);
  std::vector<Completion> completions;
  Runner(plan.limits, meter, mesh).retrying([&] { completions = generate(rollout, prompts); });
  return completions;
}

}  // namespace burnish
