#include "burnish/algo/device_check.h"

#include "burnish/algo/grpo.h"
#include "burnish/algo/trainers.h"
#include "burnish/core/device.h"
#include "burnish/model/pretrained.h"

namespace burnish {
namespace {

constexpr Token check_vocabulary = 64;

Model tiny_model(c10::Device device, bool bf16) {
  const Json config{{"model_type", "qwen2"},    {"vocab_size", check_vocabulary}, {"hidden_size", 128},
                    {"intermediate_size", 192}, {"num_hidden_layers", 3},         {"num_attention_heads", 2},
                    {"num_key_value_heads", 1}, {"initializer_range", 0.08}};
  return load_model(parse_config(config), {.device = device.str(), .bf16 = bf16}, {});
}

Tokens check_prompt(int64_t row) {
  Tokens tokens(5 + 7 * (row % 4));
  for (size_t index = 0; index < tokens.size(); ++index) {
    tokens[index] = static_cast<Token>(derive_key(row, index) % check_vocabulary);
  }
  return tokens;
}

/// Rewards the share of a completion's tokens that are in the lowest quarter of the vocabulary.
class LowTokenTask final : public PromptDataset {
 public:
  std::optional<int64_t> size() const override { return 16; }

  std::vector<Example> fetch(const std::vector<int64_t>& rows) override {
    std::vector<Example> examples(rows.size());
    for (size_t index = 0; index < rows.size(); ++index)
      examples[index].sequences = {{.tokens = check_prompt(rows[index])}};
    return examples;
  }

  std::vector<std::vector<float>> rewards(const std::vector<int64_t>& /*rows*/,
                                          const std::vector<Tokens>& completions) override {
    std::vector<std::vector<float>> shares;
    for (const Tokens& tokens : completions) {
      const auto low = std::count_if(tokens.begin(), tokens.end(),
                                     [](Token token) { return token < check_vocabulary / 4; });
      shares.push_back({static_cast<float>(low) / static_cast<float>(tokens.size())});
    }
    return shares;
  }
};

std::vector<ops::Comparison> check_decoding(c10::Device device) {
  const Model model = tiny_model(device, /*bf16=*/false);
  Limits limits =
      plan_memory({.models = {&model}, .generated_tokens = 1024}, {.max_live_sequences = 7}).limits;
  Meter meter(device);
  const std::vector<Tokens> prompts{check_prompt(0), check_prompt(1), check_prompt(2), check_prompt(3)};
  GenerationOptions options{.num_generations = 3, .max_completion_length = 40, .stop_token_ids = {0, 1}};
  const std::vector<Completion> graph = generate({model, options, limits, meter}, prompts);
  options.cuda_graphs = false;
  const std::vector<Completion> eager = generate({model, options, limits, meter}, prompts);

  std::vector<Sequence> sequences;
  std::vector<float> sampled;
  double differing = 0;
  for (size_t index = 0; index < graph.size(); ++index) {
    differing += graph[index].tokens == eager[index].tokens ? 0 : 1;
    sequences.push_back(continued(prompts[index / options.num_generations], graph[index].tokens));
    sampled.insert(sampled.end(), graph[index].log_probs.begin(), graph[index].log_probs.end());
  }
  const Tensor scored = Runner(limits, meter).score(model, sequences).log_probs.to(at::kCPU);
  return {
      {"decoding = forward pass, float32", number((scored - to_tensor(sampled)).abs().max()), 1e-3},
      {device.is_cuda() ? "graph = eager decoding, float32" : "decoding repeats, float32 (graphs need CUDA)",
       differing, 0}};
}

ops::Comparison check_learning(c10::Device device, bool bf16) {
  Model model = tiny_model(device, bf16);
  GrpoOptions options;
  options.schedule = {.learning_rate = 2e-3, .lr_scheduler_type = "constant"};
  options.max_steps = 40;
  options.per_device_train_batch_size = 32;
  options.generation.max_completion_length = 8;
  options.reward_names = {"low_tokens"};
  Trainer trainer = make_trainer(options, {model});
  LowTokenTask task;
  const double before = trainer.evaluate(task).at("reward");
  trainer.train(task);
  const double after = trainer.evaluate(task).at("reward");
  return {
      fmt::format("GRPO reward rises, {}: {:.2f} to {:.2f}", bf16 ? "bfloat16" : "float32", before, after),
      /*error=*/1 - after, /*tolerance=*/(1 - before) / 2};
}

}  // namespace

std::vector<ops::Comparison> check_device(c10::Device device) {
  std::vector<ops::Comparison> rows =
      ops::check_operators(ops::choose_backend(device, true), device, /*real_sizes=*/true);
  for (ops::Comparison& row : check_decoding(device)) rows.push_back(std::move(row));
  rows.push_back(check_learning(device, /*bf16=*/false));
  if (has_bfloat16(device)) rows.push_back(check_learning(device, /*bf16=*/true));
  return rows;
}

}  // namespace burnish
