#include "burnish/program/traversal.h"

namespace burnish {

Traversal::Traversal(const Pass& pass, int64_t micro_batch)
    : pass_(pass),
      micro_batch_(micro_batch),
      context_(pass.model.context(pass.micro_batches[micro_batch])),
      records_(pass.model.block_count()) {}

void Traversal::perform(const Action& action) {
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
    default:
      throw std::logic_error("A traversal was given a transfer.");
  }
}

Tensor Traversal::hand_over(Cargo cargo) {
  // The next norm would add the two in float32, so adding them here changes no bit.
  Tensor values = cargo == Cargo::gradient ? gradient_ : hidden_.residual;
  if (cargo == Cargo::hidden && hidden_.delta.defined()) values = values + hidden_.delta;
  values = values.contiguous();
  hidden_ = {};
  gradient_.reset();
  return values;
}

void Traversal::accept(const Action& action, const Tensor& cargo) {
  if (action.verb == Verb::input_gradient) {
    gradient_ = cargo;
  } else if (action.blocks.first > 0) {
    hidden_ = {cargo};
  }
}

void Traversal::forward(Range blocks, Keep keep) {
  for (int64_t block = blocks.first; block < blocks.end; ++block) {
    Record& record = records_[block];
    hidden_ = pass_.model.block(block).forward(context_, hidden_, record);
    if (keep != Keep::everything) record = {.input = keep == Keep::input ? record.input : Tensor()};
  }
}

void Traversal::store(Range blocks) {
  const auto records = std::span(records_).subspan(blocks.first, blocks.size());
  pass_.tape->store(records, context_.batch.tape_rows);
  std::fill(records.begin(), records.end(), Record());
}

}  // namespace burnish
