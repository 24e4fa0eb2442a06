#include "burnish/program/program.h"

namespace burnish {
namespace {

class ProgramWriter {
 public:
  explicit ProgramWriter(const Route& route) : route_(route) {}

  void add(Verb verb, Range blocks, Keep keep = Keep::nothing) {
    if (blocks.size() > 0) program_.push_back({verb, blocks, route_.micro_batch, keep});
  }

  void add(Verb verb, int64_t block, Keep keep = Keep::nothing) { add(verb, {block, block + 1}, keep); }

  /// Takes the pass up where the tape ends, and returns the first block that is still to run.
  int64_t resume(Keep keep) {
    if (route_.taped_layers == 0) return 0;
    const int64_t block = route_.taped_layers + 1;
    add(Verb::restore, block);
    add(Verb::recompute, block, keep);
    return block + 1;
  }

  void read_out() { add(Verb::readout, route_.blocks - 1); }

  Program finish() { return std::move(program_); }

 private:
  const Route& route_;
  Program program_;
};

bool is_taped(const Route& route, int64_t block) {
  return block >= 1 && block <= route.taped_layers;
}

Keep kept_for_training(const Route& route, int64_t block) {
  if (block < route.first_trained_block) return Keep::nothing;
  const bool is_recomputed =
      block > route.taped_layers && block <= route.taped_layers + route.recomputed_layers;
  return is_recomputed ? Keep::input : Keep::everything;
}

}  // namespace

Program generation_program(const Route& route) {
  ProgramWriter writer(route);
  const int64_t taped_end = route.taped_layers == 0 ? 0 : route.taped_layers + 2;
  writer.add(Verb::forward, {0, taped_end}, Keep::everything);
  writer.add(Verb::store, {1, taped_end});
  writer.add(Verb::forward, {taped_end, route.blocks});
  writer.read_out();
  return writer.finish();
}

Program scoring_program(const Route& route) {
  ProgramWriter writer(route);
  writer.add(Verb::forward, {writer.resume(Keep::nothing), route.blocks});
  writer.read_out();
  return writer.finish();
}

Program training_program(const Route& route) {
  ProgramWriter writer(route);
  for (int64_t block = writer.resume(kept_for_training(route, route.taped_layers + 1)); block < route.blocks;
       ++block) {
    writer.add(Verb::forward, block, kept_for_training(route, block));
  }
  writer.read_out();
  for (int64_t block = route.blocks - 1; block >= route.first_trained_block; --block) {
    if (is_taped(route, block)) writer.add(Verb::restore, block);
    if (kept_for_training(route, block) == Keep::input) writer.add(Verb::recompute, block, Keep::everything);
    writer.add(Verb::input_gradient, block);
    writer.add(Verb::weight_gradient, block);
  }
  return writer.finish();
}

}  // namespace burnish
