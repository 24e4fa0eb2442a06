#include "burnish/program/program.h"

#include "burnish/core/numbers.h"

namespace burnish {
namespace {

int64_t last_layer(const MicroBatchPlan& plan) {
  return plan.blocks - 2;
}

class ProgramBuilder {
 public:
  explicit ProgramBuilder(const MicroBatchPlan& plan) : plan_(plan) {}

  void add(ActionType type, Range blocks, Keep keep = Keep::nothing) {
    if (blocks.size() > 0) program_.push_back({type, blocks, plan_.micro_batch, keep});
  }

  void add(ActionType type, int64_t block, Keep keep = Keep::nothing) { add(type, {block, block + 1}, keep); }

  /// Skips the blocks that the tape covers, and returns the first block that must still run.
  int64_t skip_taped_blocks(Range stage) {
    if (plan_.taped_layers == 0) return stage.first;
    add(ActionType::load_input, last_layer(plan_));
    return last_layer(plan_);
  }

  void read_out(Range stage, Keep keep = Keep::nothing) {
    if (stage.end == plan_.blocks) add(ActionType::readout, plan_.blocks - 1, keep);
  }

  Program finish() { return std::move(program_); }

 private:
  const MicroBatchPlan& plan_;
  Program program_;
};

bool is_restored(const MicroBatchPlan& plan, int64_t block) {
  return plan.taped_layers > 0 && block >= 1 && block < last_layer(plan);
}

bool is_recomputed(const MicroBatchPlan& plan, Range stage, int64_t block) {
  if (plan.taped_layers > 0) return is_restored(plan, block) && block > plan.taped_layers;
  if (last_layer(plan) == 0) return false;  // A module recomputes its own layers.
  const Range layers{std::max<int64_t>(stage.first, 1), std::min(stage.end, last_layer(plan) + 1)};
  const int64_t share = divide_up(plan.recomputed_layers * layers.size(), last_layer(plan));
  return block >= layers.first && block < layers.first + share;
}

Keep kept_for_training(const MicroBatchPlan& plan, Range stage, int64_t block) {
  if (block < plan.first_trained_block) return Keep::nothing;
  return is_recomputed(plan, stage, block) ? Keep::input : Keep::everything;
}

}  // namespace

std::string_view name_of(ActionType type) {
  constexpr std::array names{"forward", "recompute",      "store",           "restore", "load_input",
                             "readout", "input_gradient", "weight_gradient", "gather",  "release",
                             "reduce",  "send",           "receive",         "offload"};
  return names.at(static_cast<size_t>(type));
}

std::vector<int64_t> Action::used_blocks(bool has_tied_head) const {
  std::vector<int64_t> used;
  if (type != ActionType::forward && type != ActionType::recompute && type != ActionType::readout &&
      !adds_gradients())
    return used;
  for (int64_t block = blocks.first; block < blocks.end; ++block) used.push_back(block);
  if (type == ActionType::readout && has_tied_head) used.push_back(0);
  return used;
}

Program generation_program(const MicroBatchPlan& plan) {
  ProgramBuilder builder(plan);
  const int64_t taped_end = plan.taped_layers == 0 ? 0 : last_layer(plan) + 1;
  if (plan.taped_layers > 0) {
    builder.add(ActionType::forward, {0, plan.taped_layers + 1}, Keep::everything);
    builder.add(ActionType::forward, {plan.taped_layers + 1, taped_end}, Keep::input);
    builder.add(ActionType::store, {1, taped_end});
  }
  builder.add(ActionType::forward, {taped_end, plan.blocks});
  builder.read_out({0, plan.blocks});
  return builder.finish();
}

Program scoring_forward(const MicroBatchPlan& plan, Range stage) {
  ProgramBuilder builder(plan);
  for (int64_t block = builder.skip_taped_blocks(stage); block < stage.end; ++block)
    builder.add(ActionType::forward, block);
  builder.read_out(stage);
  return builder.finish();
}

Program training_forward(const MicroBatchPlan& plan, Range stage) {
  ProgramBuilder builder(plan);
  for (int64_t block = builder.skip_taped_blocks(stage); block < stage.end; ++block) {
    builder.add(ActionType::forward, block, kept_for_training(plan, stage, block));
  }
  builder.read_out(stage, Keep::everything);
  return builder.finish();
}

Program training_backward(const MicroBatchPlan& plan, Range stage, Gradients gradients) {
  ProgramBuilder builder(plan);
  for (int64_t block = stage.end - 1; block >= std::max(stage.first, plan.first_trained_block); --block) {
    if (gradients != Gradients::weight) {
      if (is_restored(plan, block)) builder.add(ActionType::restore, block);
      if (is_recomputed(plan, stage, block)) builder.add(ActionType::recompute, block);
      builder.add(ActionType::input_gradient, block);
    }
    if (gradients != Gradients::input) builder.add(ActionType::weight_gradient, block);
  }
  return builder.finish();
}

Program scoring_program(const MicroBatchPlan& plan) {
  return scoring_forward(plan, {0, plan.blocks});
}

Program training_program(const MicroBatchPlan& plan) {
  Program program = training_forward(plan, {0, plan.blocks});
  append(program, training_backward(plan, {0, plan.blocks}, Gradients::both));
  return program;
}

}  // namespace burnish
