#include "burnish/program/program.h"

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
  int64_t resume() {
    if (route_.taped_layers == 0) return 0;
    add(Verb::resume, last_layer(route_));
    return last_layer(route_);
  }

  void read_out() { add(Verb::readout, route_.blocks - 1); }

  Program finish() { return std::move(program_); }

 private:
  const Route& route_;
  Program program_;
};

bool is_restored(const Route& route, int64_t block) {
  return route.taped_layers > 0 && block >= 1 && block < last_layer(route);
}

bool is_recomputed(const Route& route, int64_t block) {
  if (route.taped_layers > 0) return is_restored(route, block) && block > route.taped_layers;
  return block >= 1 && block <= route.recomputed_layers;
}

Keep kept_for_training(const Route& route, int64_t block) {
  if (block < route.first_trained_block) return Keep::nothing;
  return is_recomputed(route, block) ? Keep::input : Keep::everything;
}

}  // namespace

Program generation_program(const Route& route) {
  ProgramWriter writer(route);
  const int64_t taped_end = route.taped_layers == 0 ? 0 : last_layer(route) + 1;
  if (route.taped_layers > 0) {
    writer.add(Verb::forward, {0, route.taped_layers + 1}, Keep::everything);
    writer.add(Verb::forward, {route.taped_layers + 1, taped_end}, Keep::input);
    writer.add(Verb::store, {1, taped_end});
  }
  writer.add(Verb::forward, {taped_end, route.blocks});
  writer.read_out();
  return writer.finish();
}

Program scoring_program(const Route& route) {
  ProgramWriter writer(route);
  writer.add(Verb::forward, {writer.resume(), route.blocks});
  writer.read_out();
  return writer.finish();
}

Program training_program(const Route& route) {
  ProgramWriter writer(route);
  for (int64_t block = writer.resume(); block < route.blocks; ++block) {
    writer.add(Verb::forward, block, kept_for_training(route, block));
  }
  writer.read_out();
  for (int64_t block = route.blocks - 1; block >= route.first_trained_block; --block) {
    if (is_restored(route, block)) writer.add(Verb::restore, block);
    if (is_recomputed(route, block)) writer.add(Verb::recompute, block);
    writer.add(Verb::input_gradient, block);
    writer.add(Verb::weight_gradient, block);
  }
  return writer.finish();
}

}  // namespace burnish
