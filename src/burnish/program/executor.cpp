#include "burnish/program/executor.h"

#include <map>

#include "burnish/core/device.h"
#include "burnish/parallel/shard_manager.h"
#include "burnish/program/offloaded_inputs.h"
#include "burnish/program/p2p.h"

namespace burnish {
namespace {

bool has_micro_batch(const Action& action) {
  return action.type != ActionType::gather && action.type != ActionType::release &&
         action.type != ActionType::reduce;
}

/// The tensors of a micro-batch that is in flight.
class MicroBatchRun {
 public:
  MicroBatchRun(const ProgramInputs& inputs, int64_t index)
      : inputs_(inputs),
        index_(index),
        context_(inputs.model.context(inputs.micro_batches[index])),
        records_(inputs.model.block_count()) {
    if (context_.batch.offloads_inputs && inputs.tape == nullptr) offloaded_.emplace(inputs.model.device());
  }

  /// Performs any action but a transfer.
  void compute(const Action& action) {
    const int64_t index = action.blocks.first;
    const Block& block = inputs_.model.block(index);
    std::unique_ptr<Record>& record = records_[index];
    switch (action.type) {
      case ActionType::forward:
        return forward(action.blocks, action.keep);
      case ActionType::recompute:
        if (offloaded_) record->input() = offloaded_->take(index);
        return block.recompute(context_, {record->input()}, *record);
      case ActionType::store:
        return store(action.blocks);
      case ActionType::restore:
        record = restore(index);
        return;
      case ActionType::load_input:
        hidden_ = {restore(index)->input()};
        return;
      case ActionType::readout:
        gradient_ = inputs_.readout(index_, std::exchange(hidden_, {}).delta);
        return;
      case ActionType::input_gradient:
        // With a tape the embedding's forward pass is skipped, and its backward pass needs nothing from that.
        if (!record) record = block.make_record();
        gradient_ = block.input_gradient(context_, gradient_, *record);
        return;
      case ActionType::weight_gradient:
        return block.weight_gradient(context_, *std::exchange(record, nullptr));
      default:
        throw std::logic_error("A transfer was taken for compute.");
    }
  }

  /// Takes out the hidden state or the gradient as one float32 tensor, to send to another stage.
  Tensor take_payload(Payload payload) {
    // The next norm would add the two in float32, so adding them here gives the same bits.
    Tensor values = payload == Payload::gradient ? gradient_ : hidden_.residual;
    if (payload == Payload::hidden && hidden_.delta.defined()) values = values + hidden_.delta;
    values = values.contiguous();
    hidden_ = {};
    gradient_.reset();
    return values;
  }

  /// Makes a tensor from another stage the input of `action`.
  void set_payload(const Action& action, const Tensor& payload) {
    if (action.type == ActionType::input_gradient) {
      gradient_ = payload;
    } else if (action.blocks.first > 0) {
      hidden_ = {payload};
    }
  }

 private:
  void forward(Range blocks, Keep keep) {
    for (int64_t index = blocks.first; index < blocks.end; ++index) {
      const Block& block = inputs_.model.block(index);
      std::unique_ptr<Record> record = block.make_record();
      hidden_ = block.forward(context_, hidden_, *record);
      if (keep == Keep::input) {
        records_[index] = block.make_record();
        if (offloaded_) {
          offloaded_->store(index, record->input());
        } else {
          records_[index]->input() = record->input();
        }
      } else if (keep == Keep::everything) {
        records_[index] = std::move(record);
      }
    }
  }

  void store(Range blocks) {
    const auto records = std::span(records_).subspan(blocks.first, blocks.size());
    inputs_.tape->store(records, context_.batch.tape_rows);
    std::fill(records.begin(), records.end(), nullptr);
  }

  std::unique_ptr<Record> restore(int64_t index) const {
    std::unique_ptr<Record> record = inputs_.model.block(index).make_record();
    inputs_.tape->restore(index - 1, context_.batch.tape_rows, *record);
    return record;
  }

  const ProgramInputs& inputs_;
  int64_t index_;
  BlockContext context_;
  std::vector<std::unique_ptr<Record>> records_;
  std::optional<OffloadedInputs> offloaded_;
  Hidden hidden_;
  Tensor gradient_;
};

class Executor {
 public:
  Executor(const Program& program, const ProgramInputs& inputs, Profiler* profiler)
      : inputs_(inputs), profiler_(profiler), clock_(inputs.model.device()) {
    bool gathers = false;
    for (const Action& action : program) {
      if (has_micro_batch(action)) last_actions_[action.micro_batch] = &action;
      gathers |= action.type == ActionType::gather;
      is_training_ |= action.adds_gradients();
    }
    if (inputs.mesh == nullptr) return;
    const Weights& weights = inputs.model.weights();
    if (inputs.mesh->is_pipeline()) p2p_.emplace(inputs.mesh->pipeline, weights.device(), profiler);
    if (gathers || is_training_) shards_.emplace(weights, *inputs.mesh, profiler);
    if (!is_training_) return;
    shards_->begin_gradients();
    weights.has_gradients = true;
  }

  /// On several ranks, the first error is kept for `finish`, and from then on only transfers run.
  void run(const Action& action) {
    try {
      dispatch(action);
    } catch (const std::exception&) {
      if (error_ || inputs_.mesh == nullptr || inputs_.mesh->world.size() == 1 ||
          inputs_.mesh->world.has_failed())
        throw;
      error_ = std::current_exception();
      in_flight_.clear();
      if (action.is_transfer()) dispatch(action);
    }
    if (has_micro_batch(action) && last_actions_[action.micro_batch] == &action)
      in_flight_.erase(action.micro_batch);
  }

  void finish() {
    if (p2p_) p2p_->finish();
    if (shards_ && is_training_) shards_->end_gradients();
    if (error_) std::rethrow_exception(error_);
  }

 private:
  void dispatch(const Action& action) {
    const int64_t block = action.blocks.first;
    if (action.type == ActionType::gather) return shards_->gather(block);
    if (action.type == ActionType::release) return shards_->release(block);
    if (action.type == ActionType::reduce) return shards_->reduce(block);
    if (!inputs_.micro_batches[action.micro_batch].tokens.defined()) return;
    if (action.type == ActionType::receive) return p2p_->receive(action, buffer_for(action));
    if (action.type == ActionType::offload) return p2p_->offload(action.micro_batch);
    if (action.type != ActionType::send) return compute(action);
    if (action.payload == Payload::tokens) return p2p_->send(action, buffer_for(action));
    p2p_->send(action,
               error_ ? buffer_for(action).zero_() : micro_batch(action).take_payload(action.payload));
  }

  MicroBatchRun& micro_batch(const Action& action) {
    return in_flight_.try_emplace(action.micro_batch, inputs_, action.micro_batch).first->second;
  }

  /// Tokens are sent from one rank's batch directly into the other's.
  Tensor buffer_for(const Action& action) const {
    const Batch& batch = inputs_.micro_batches[action.micro_batch];
    if (action.payload == Payload::tokens) return batch.tokens;
    const int64_t producer = action.blocks.first - (action.payload == Payload::hidden ? 1 : 0);
    return batch.tokens.new_empty({inputs_.model.output_rows(producer, batch), inputs_.model.config().hidden},
                                  at::kFloat);
  }

  void compute(const Action& action) {
    const bool may_receive =
        p2p_ && (action.type == ActionType::forward || action.type == ActionType::input_gradient);
    const Tensor received = may_receive ? p2p_->take(action.micro_batch) : Tensor();
    if (error_) return;
    if (received.defined()) micro_batch(action).set_payload(action, received);
    const std::vector<int64_t> sharded_blocks =
        shards_ ? action.used_blocks(inputs_.model.has_tied_head()) : std::vector<int64_t>();
    for (const int64_t block : sharded_blocks) shards_->await(block);

    const double start = inputs_.timings ? synchronized_time() : 0;
    {
      const Profiler::Span span =
          profiler_ ? profiler_->detail(name_of(action.type), {action.micro_batch, action.blocks.first})
                    : Profiler::Span(nullptr, {}, false);
      for (const int64_t block : sharded_blocks) {
        if (action.adds_gradients()) shards_->allocate_gradient(block);
      }
      micro_batch(action).compute(action);
    }
    if (inputs_.timings) inputs_.timings->push_back({action, start, synchronized_time()});
  }

  double synchronized_time() const {
    synchronize_compute(inputs_.model.device());
    return clock_.seconds();
  }

  const ProgramInputs& inputs_;
  Profiler* profiler_;
  Profiler clock_;
  bool is_training_ = false;
  std::map<int64_t, const Action*> last_actions_;
  std::map<int64_t, MicroBatchRun> in_flight_;
  std::optional<P2pCommunicator> p2p_;
  std::optional<ShardManager> shards_;
  std::exception_ptr error_;
};

int64_t flops_per_token(const BlockSizes& sizes, ActionType type) {
  if (type == ActionType::forward || type == ActionType::input_gradient) return sizes.forward_flops;
  if (type == ActionType::recompute) return sizes.recompute_flops;
  return type == ActionType::weight_gradient ? sizes.weight_gradient_flops : 0;
}

}  // namespace

void execute(const Program& program, const ProgramInputs& inputs, Profiler* profiler) {
  Executor executor(program, inputs, profiler);
  try {
    for (const Action& action : program) executor.run(action);
  } catch (const std::exception& error) {
    // This error has interrupted the transfers, so other ranks may be waiting for ever.
    if (inputs.mesh) inputs.mesh->world.abort(error.what());
    throw;
  }
  executor.finish();
  if (profiler) profiler->count_flops(count_flops(program, inputs));
}

double count_flops(const Program& program, const ProgramInputs& inputs) {
  const Model& model = inputs.model;
  double flops = 0;
  for (const Action& action : program) {
    for (const int64_t block : action.used_blocks(/*has_tied_head=*/false)) {
      const Batch& batch = inputs.micro_batches[action.micro_batch];
      if (!batch.tokens.defined()) continue;
      flops += static_cast<double>(model.output_rows(block, batch) *
                                   flops_per_token(model.block(block).sizes(), action.type));
    }
  }
  return flops;
}

}  // namespace burnish
