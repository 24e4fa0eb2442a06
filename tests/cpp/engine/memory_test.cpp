// The memory plan, and runs that have too little memory.

#include <c10/core/CPUAllocator.h>

#include <atomic>

#include "burnish/train/inference.h"
#include "engine/even_tokens.h"
#include "engine/refusal.h"

namespace burnish {
namespace {

/// While it lives, it is the CPU's allocator, and has only `capacity` bytes. It must outlive its tensors.
class LimitedAllocator final : public c10::Allocator {
 public:
  explicit LimitedAllocator(int64_t capacity = std::numeric_limits<int64_t>::max()) : capacity_(capacity) {
    c10::SetCPUAllocator(this);
  }
  LimitedAllocator(const LimitedAllocator&) = delete;
  LimitedAllocator& operator=(const LimitedAllocator&) = delete;
  ~LimitedAllocator() override { c10::SetCPUAllocator(c10::GetDefaultCPUAllocator()); }

  int64_t held() const { return held_; }
  int64_t peak() const { return peak_; }
  int64_t failures() const { return failures_; }

  c10::DataPtr allocate(size_t size) override {
    const auto bytes = static_cast<int64_t>(size);
    if (held_ + bytes > capacity_) {
      ++failures_;
      throw std::bad_alloc();
    }
    auto allocation =
        std::make_unique<Allocation>(Allocation{this, bytes, c10::GetDefaultCPUAllocator()->allocate(size)});
    peak_ = std::max<int64_t>(peak_, held_ += bytes);
    void* data = allocation->memory.get();
    return {data, allocation.release(), deallocate, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

 private:
  struct Allocation {
    LimitedAllocator* allocator;
    int64_t bytes;
    c10::DataPtr memory;
  };

  static void deallocate(void* context) {
    const std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
    allocation->allocator->held_ -= allocation->bytes;
  }

  int64_t capacity_;
  std::atomic<int64_t> held_ = 0;
  std::atomic<int64_t> peak_ = 0;
  std::atomic<int64_t> failures_ = 0;
};

TEST(MemoryPlan, NeverGivesOutMoreThanTheBudget) {
  const std::array models{tiny_model("llama"), tiny_model("gpt2", {.bf16 = true}),
                          tiny_model("qwen3", {.lora = tiny_adapter()})};
  for (RandomKey seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    RandomInts random(seed);
    const Model& model = models[seed % models.size()];
    const int64_t budget = random.between(1'500'000, 3'000'000) << random.between(0, 6);
    const MemoryPlan plan = plan_memory({.models = {&model},
                                         .optimizer_bytes = Optimizer::state_bytes(model),
                                         .generated_tokens = random.between(0, 4) * 500,
                                         .fills_tape = seed % 2 == 0},
                                        {.memory_budget = budget});
    const MemoryLimits& limits = plan.limits;
    const int64_t logit_bytes = limits.head_chunk_tokens * tiny_vocabulary * 4;
    const int64_t pool = std::max(limits.activation_bytes + limits.tape_bytes, limits.cache_bytes);
    ASSERT_LE(plan.state.total() + logit_bytes + pool, budget);
    ASSERT_GT(std::min({limits.activation_bytes, limits.micro_batch_tokens, limits.live_sequences}), 0);
    ASSERT_GE(std::min(limits.cache_bytes, limits.tape_bytes), 0);
  }
}

TEST(MemoryPlan, CountsOnlyTheAdapterOfALoraReference) {
  const Model policy = tiny_model("llama", {.lora = tiny_adapter()});
  const Model reference = policy.frozen_copy();
  const MemoryPlan alone = plan_memory({.models = {&policy}}, {});
  const MemoryPlan both =
      plan_memory({.models = {&policy, &reference},
                   .optimizer_bytes = Optimizer::state_bytes(policy) + Optimizer::state_bytes(reference)},
                  {});
  EXPECT_EQ(both.state.weights, alone.state.weights + alone.state.gradients);
  EXPECT_EQ(both.state.optimizer, 2 * alone.state.gradients);
}

TEST(MemoryPlan, GivesTheTapeMuchOfAHostOnlyWithinABudget) {
  SKIP_ON_GPU("This limit is for a CPU.");
  const Model model = tiny_model("llama");
  const MemoryNeeds needs{.models = {&model}, .generated_tokens = 100, .fills_tape = true};
  EXPECT_LE(plan_memory(needs, {}).limits.tape_bytes, int64_t{2816} << 20);
  EXPECT_GT(plan_memory(needs, {.memory_budget = int64_t{8} << 30}).limits.tape_bytes, int64_t{4} << 30);
}

TEST(MemoryPlan, RefusesByPurposeWhatCannotFit) {
  const Model model = tiny_model("llama");
  const MemoryOptions options{.memory_budget = 3 * plan_memory({.models = {&model}}, {}).state.weights};
  EXPECT_TRUE(refuses(
      [&] { plan_memory({.models = {&model}, .optimizer_bytes = Optimizer::state_bytes(model)}, options); },
      {"weights", "gradients", "optimizer", "memory_budget"}));
  EXPECT_NO_THROW(plan_memory({.models = {&model}}, options));
}

/// How three steps of GRPO on long prompts change a layer's weights.
std::vector<float> grpo_update(const MemoryOptions& memory = {}) {
  Model model = tiny_model("llama");
  const Tensor before = model.weights().blocks()[1].master.clone();
  EvenTokens task(8, /*streams=*/false, /*shortest=*/200);
  GrpoOptions options = quick_grpo(3);
  // With the usual epsilon, Adam blows rounding in a gradient near 0 up to a whole step.
  options.optimizer.adam_epsilon = 1e-2;
  options.memory = memory;
  make_trainer(options, {model}).train({task, task});
  return to_vector<float>(model.weights().blocks()[1].master - before);
}

TEST(Memory, ARunStaysWithinAnyBudgetAndLearnsTheSame) {
  SKIP_ON_GPU("LimitedAllocator replaces only the CPU allocator.");
  const Tensor expected = to_tensor(grpo_update());
  for (int64_t budget = 4'000'000; budget < 30'000'000; budget += budget / 6) {
    SCOPED_TRACE(budget);
    const LimitedAllocator device;
    EXPECT_LE(ops::relative_error(to_tensor(grpo_update({.memory_budget = budget})), expected), 1e-3);
    EXPECT_LE(device.peak(), budget);
  }
}

TEST(Memory, ARunThatRunsOutRetriesAndLearnsTheSame) {
  SKIP_ON_GPU("LimitedAllocator replaces only the CPU allocator.");
  const Tensor expected = to_tensor(grpo_update());
  for (const int64_t capacity : {3'000'000, 4'500'000, 6'000'000}) {
    SCOPED_TRACE(capacity);
    const LimitedAllocator device(capacity);
    EXPECT_LE(ops::relative_error(to_tensor(grpo_update()), expected), 1e-3);
    EXPECT_GT(device.failures(), 0);
  }
}

TEST(Memory, ARunThatNeverFitsSaysSo) {
  SKIP_ON_GPU("LimitedAllocator replaces only the CPU allocator.");
  const LimitedAllocator device(1'200'000);
  EXPECT_TRUE(refuses([] { grpo_update(); }, {"ran out of memory", "max_completion_length"}));
}

TEST(Memory, GenerationThatRunsOutRetriesAndSamplesTheSame) {
  SKIP_ON_GPU("LimitedAllocator replaces only the CPU allocator.");
  const Model model = tiny_model("llama");
  const InferenceOptions options{.generation = {.num_generations = 8, .max_completion_length = 20}};
  const std::vector<Episode> expected = complete(model, tiny_prompts(), options);
  const LimitedAllocator device(200'000);
  const std::vector<Episode> actual = complete(model, tiny_prompts(), options);
  EXPECT_GT(device.failures(), 0);
  EXPECT_TRUE(
      std::equal(actual.begin(), actual.end(), expected.begin(), expected.end(),
                 [](const Episode& one, const Episode& other) { return one.tokens == other.tokens; }));
}

TEST(Memory, TheTapeIsFreedWhenTrainingEnds) {
  SKIP_ON_GPU("LimitedAllocator replaces only the CPU allocator.");
  const LimitedAllocator device;
  Model model = tiny_model("llama");
  EvenTokens task(8, /*streams=*/false, /*shortest=*/200);
  Trainer trainer = make_trainer(quick_grpo(1), {model});
  trainer.train({task, task});
  EXPECT_LT(device.held(), trainer.memory_plan().state.total() + 50'000);
}

}  // namespace
}  // namespace burnish
