#include "burnish/program/program.h"

#include "burnish/core/numbers.h"

namespace burnish {
namespace {

int64_t last_layer(const Route& route) {
  return route.blocks - 2;
}

class ProgramWriter {
 public:
  explicit ProgramWriter(const Route& route) : route_(route) {}

  void add(Verb verb, Range blocks, Keep keep = Keep::nothing) {
    if (blocks.size() > 0) program_.push_back({verb, blocks, route_.micro_batch, keep});
  }

  void add(Verb verb, int64_t block, Keep keep = Keep::nothing) { add(verb, {block, block + 1}, keep); }

  /// Skips what a tape makes needless, and returns the first block that is still to run.
  int64_t resume(Range stage) {
    if (route_.taped_layers == 0) return stage.first;
    add(Verb::resume, last_layer(route_));
    return last_layer(route_);
  }

  void read_out(Range stage, Keep keep = Keep::nothing) {
    if (stage.end == route_.blocks) add(Verb::readout, route_.blocks - 1, keep);
  }

  Program finish() { return std::move(program_); }

 private:
  const Route& route_;
  Program program_;
};

bool is_restored(const Route& route, int64_t block) {
  return route.taped_layers > 0 && block >= 1 && block < last_layer(route);
}

bool is_recomputed(const Route& route, Range stage, int64_t block) {
  if (route.taped_layers > 0) return is_restored(route, block) && block > route.taped_layers;
  const Range layers{std::max<int64_t>(stage.first, 1), std::min(stage.end, last_layer(route) + 1)};
  const int64_t share = divide_up(route.recomputed_layers * layers.size(), last_layer(route));
  return block >= layers.first && block < layers.first + share;
}

Keep kept_for_training(const Route& route, Range stage, int64_t block) {
  if (block < route.first_trained_block) return Keep::nothing;
  return is_recomputed(route, stage, block) ? Keep::input : Keep::everything;
}

}  // namespace

std::string_view name_of(Verb verb) {
  constexpr std::array names{"forward", "recompute",      "store",           "restore", "resume",
                             "readout", "input_gradient", "weight_gradient", "gather",  "release",
                             "reduce",  "send",           "receive",         "offload"};
  return names.at(static_cast<size_t>(verb));
}

std::vector<int64_t> Action::used_blocks(bool has_tied_head) const {
  std::vector<int64_t> used;
  if (verb != Verb::forward && verb != Verb::recompute && verb != Verb::readout && !adds_gradients())
    return used;
  for (int64_t block = blocks.first; block < blocks.end; ++block) used.push_back(block);
  if (verb == Verb::readout && has_tied_head) used.push_back(0);
  return used;
}

Program generation_program(const Route& route) {
  ProgramWriter writer(route);
  const int64_t taped_end = route.taped_layers == 0 ? 0 : last_layer(route) + 1;
  if (route.taped_layers > 0) {
    writer.add(Verb::forward, {0, route.taped_layers + 1}, Keep::everything);
    writer.add(Verb::forward, {route.taped_layers + 1, taped_end}, Keep::input);
    writer.add(Verb::store, {1, taped_end});
  }
  writer.add(Verb::forward, {taped_end, route.blocks});
  writer.read_out({0, route.blocks});
  return writer.finish();
}

Program scoring_forward(const Route& route, Range stage) {
  ProgramWriter writer(route);
  for (int64_t block = writer.resume(stage); block < stage.end; ++block) writer.add(Verb::forward, block);
  writer.read_out(stage);
  return writer.finish();
}

Program training_forward(const Route& route, Range stage) {
  ProgramWriter writer(route);
  for (int64_t block = writer.resume(stage); block < stage.end; ++block) {
    writer.add(Verb::forward, block, kept_for_training(route, stage, block));
  }
  writer.read_out(stage, Keep::everything);
  return writer.finish();
}

Program training_backward(const Route& route, Range stage, Gradients gradients) {
  ProgramWriter writer(route);
  for (int64_t block = stage.end - 1; block >= std::max(stage.first, route.first_trained_block); --block) {
    if (gradients != Gradients::weight) {
      if (is_restored(route, block)) writer.add(Verb::restore, block);
      if (is_recomputed(route, stage, block)) writer.add(Verb::recompute, block);
      writer.add(Verb::input_gradient, block);
    }
    if (gradients != Gradients::input) writer.add(Verb::weight_gradient, block);
  }
  return writer.finish();
}

Program scoring_program(const Route& route) {
  return scoring_forward(route, {0, route.blocks});
}

Program training_program(const Route& route) {
  Program program = training_forward(route, {0, route.blocks});
  append(program, training_backward(route, {0, route.blocks}, Gradients::both));
  return program;
}

}  // namespace burnish
