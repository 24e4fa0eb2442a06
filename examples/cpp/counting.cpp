// GRPO with no Python: a small random Llama learns to count on from its prompt.

#include <burnish/algo/grpo.h>
#include <burnish/algo/trainers.h>
#include <burnish/model/pretrained.h>

#include <iostream>

using namespace burnish;

constexpr Token digits = 10;

/// Both the prompts and their reward function.
class Counting final : public Dataset, public RewardFunctions {
 public:
  std::optional<int64_t> size() const override { return digits; }

  std::vector<Example> fetch(const std::vector<int64_t>& rows) override {
    std::vector<Example> prompts(rows.size());
    for (size_t at = 0; at < rows.size(); ++at)
      prompts[at].sequences = {{.tokens = {static_cast<Token>(rows[at])}}};
    return prompts;
  }

  /// The share of a completion's tokens that are one more than the token before.
  std::vector<std::vector<float>> rewards(const std::vector<int64_t>& rows,
                                          const std::vector<Tokens>& completions) override {
    std::vector<std::vector<float>> shares;
    for (const Tokens& tokens : completions) {
      auto last = static_cast<Token>(rows[shares.size()]);
      float right = 0;
      for (const Token token : tokens) right += token == (std::exchange(last, token) + 1) % digits ? 1 : 0;
      shares.push_back({right / static_cast<float>(tokens.size())});
    }
    return shares;
  }
};

int main() try {
  // For a trained model, parse its config.json, and pass read_safetensors({"model.safetensors"}).
  const Json config{{"model_type", "llama"},    {"vocab_size", digits},   {"hidden_size", 64},
                    {"intermediate_size", 128}, {"num_hidden_layers", 2}, {"num_attention_heads", 2}};
  Model model = load_model(parse_config(config), {}, std::nullopt);

  GrpoOptions options;
  options.schedule = {.learning_rate = 2e-3};
  options.max_steps = 100;
  options.per_device_train_batch_size = 16 * digits;
  options.generation = {.num_generations = 16, .max_completion_length = 3};
  options.reward_names = {"counting"};

  Counting counting;
  Trainer trainer = make_trainer(options, {model});
  trainer.train({counting, counting}, [](Event event, Progress& progress, const Metrics& metrics) {
    if (event == Event::log)
      std::cout << "step " << progress.step << " reward " << metrics.at("reward") << '\n';
    return std::nullopt;
  });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
