#include "burnish/program/executor.h"

#include <map>

namespace burnish {
namespace {

/// One micro-batch on its way through one model.
class Traversal {
 public:
  Traversal(const Pass& pass, int64_t micro_batch)
      : pass_(pass),
        micro_batch_(micro_batch),
        context_(pass.model.context(pass.micro_batches[micro_batch])),
        records_(pass.model.block_count()) {}

  void perform(const Action& action) {
    const int64_t block = action.blocks.first;
    switch (action.verb) {
      case Verb::recompute:
        return pass_.model.block(block).recompute(context_, records_[block]);
      case Verb::forward:
        return forward(action.blocks, action.keep);
      case Verb::store:
        return store(action.blocks);
      case Verb::restore:
        records_[block] = pass_.tape->restore(block - 1, context_.batch.tape_rows);
        return;
      case Verb::resume:
        hidden_ = {pass_.tape->restore(block - 1, context_.batch.tape_rows).input};
        return;
      case Verb::readout:
        gradient_ = pass_.readout(micro_batch_, std::exchange(hidden_, {}).delta);
        return;
      case Verb::input_gradient:
        gradient_ = pass_.model.block(block).input_gradient(context_, gradient_, records_[block]);
        return;
      case Verb::weight_gradient:
        return pass_.model.block(block).weight_gradient(context_, std::exchange(records_[block], {}));
    }
  }

 private:
  void forward(Range blocks, Keep keep) {
    for (int64_t block = blocks.first; block < blocks.end; ++block) {
      Record& record = records_[block];
      hidden_ = pass_.model.block(block).forward(context_, hidden_, record);
      if (keep != Keep::everything) record = {.input = keep == Keep::input ? record.input : Tensor()};
    }
  }

  void store(Range blocks) {
    const auto records = std::span(records_).subspan(blocks.first, blocks.size());
    pass_.tape->store(records, context_.batch.tape_rows);
    std::fill(records.begin(), records.end(), Record());
  }

  const Pass& pass_;
  int64_t micro_batch_;
  BlockContext context_;
  std::vector<Record> records_;
  Hidden hidden_;
  Tensor gradient_;
};

std::string_view name_of(Verb verb) {
  constexpr std::array names{"forward", "recompute", "store",          "restore",
                             "resume",  "readout",   "input_gradient", "weight_gradient"};
  return names.at(static_cast<size_t>(verb));
}

int64_t elements(const Tensor& tensor) {
  return tensor.defined() ? tensor.numel() : 0;
}

/// How many weights each row is multiplied by, when a verb is applied to a block.
int64_t multiplied_weights(const Model& model, Verb verb, int64_t block) {
  if (block == 0 || verb == Verb::store || verb == Verb::restore || verb == Verb::resume) return 0;
  const Weights& weights = model.weights();
  if (block == model.block_count() - 1) {
    if (verb == Verb::forward) return 0;
    const Handle head = model.heads().language();
    return elements(verb == Verb::weight_gradient ? weights.gradient(head) : weights.compute(head));
  }
  const BlockBuffers& buffers = weights.blocks()[block];
  if (verb == Verb::weight_gradient) return elements(buffers.gradient);
  // No record holds the output of the MLP's last product.
  const int64_t skipped = verb == Verb::recompute ? model.config().intermediate * model.config().hidden : 0;
  return elements(buffers.frozen) + elements(buffers.compute) - skipped;
}

}  // namespace

void execute(const Program& program, std::span<const Pass> passes, Meter* meter) {
  using Key = std::pair<int64_t, int64_t>;
  std::map<Key, const Action*> last_actions;
  for (const Action& action : program) last_actions[{action.model, action.micro_batch}] = &action;

  std::map<Key, Traversal> under_way;
  for (const Action& action : program) {
    const Meter::Span span = meter ? meter->detail(name_of(action.verb)) : Meter::Span(nullptr, {}, false);
    const Key key{action.model, action.micro_batch};
    under_way.try_emplace(key, passes[action.model], action.micro_batch).first->second.perform(action);
    if (last_actions[key] == &action) under_way.erase(key);
  }
}

Tensor read_logits(const Model& model, const Batch& batch, const Program& program, Meter& meter, Tape* tape) {
  Tensor logits;
  const Readout readout = [&](int64_t /*micro_batch*/, const Tensor& state) {
    logits = model.heads().logits(model.context(batch), state);
    return Tensor();
  };
  const std::array passes{Pass{model, {&batch, 1}, readout, tape}};
  execute(program, passes, &meter);
  meter.count_flops(count_flops(program, passes));
  return logits;
}

double count_flops(const Program& program, std::span<const Pass> passes) {
  double flops = 0;
  for (const Action& action : program) {
    const Pass& pass = passes[action.model];
    const Batch& batch = pass.micro_batches[action.micro_batch];
    for (int64_t block = action.blocks.first; block < action.blocks.end; ++block) {
      const bool is_narrowed = block >= pass.model.config().layers && batch.output_rows.defined();
      const int64_t rows = (is_narrowed ? batch.output_rows : batch.tokens).numel();
      flops += 2.0 * static_cast<double>(rows * multiplied_weights(pass.model, action.verb, block));
    }
  }
  return flops;
}

}  // namespace burnish
