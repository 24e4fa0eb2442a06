#include "burnish/program/executor.h"

#include <map>

#include "burnish/core/device.h"
#include "burnish/parallel/shards.h"
#include "burnish/program/courier.h"
#include "burnish/program/traversal.h"

namespace burnish {
namespace {

bool is_of_a_micro_batch(const Action& action) {
  return action.verb != Verb::gather && action.verb != Verb::release && action.verb != Verb::reduce;
}

/// One pass, while its program runs.
class Execution {
 public:
  Execution(const Program& program, const Pass& pass, int64_t index, Meter* meter)
      : pass_(pass), meter_(meter), clock_(pass.model.device()) {
    bool gathers = false;
    for (const Action& action : program) {
      if (action.model != index) continue;
      if (is_of_a_micro_batch(action)) last_actions_[action.micro_batch] = &action;
      gathers |= action.verb == Verb::gather;
      learns_ |= action.adds_gradients();
    }
    if (pass.mesh == nullptr) return;
    const Weights& weights = pass.model.weights();
    if (pass.mesh->is_pipeline()) courier_.emplace(pass.mesh->pipeline, weights.device(), meter);
    if (gathers || learns_) shards_.emplace(weights, *pass.mesh, meter);
    if (!learns_) return;
    shards_->begin_gradients();
    weights.has_gradients = true;
  }

  void perform(const Action& action) {
    try {
      attempt(action);
    } catch (const std::exception&) {
      if (fault_ || pass_.mesh == nullptr || pass_.mesh->world.size() == 1 || pass_.mesh->world.has_failed())
        throw;
      fault_ = std::current_exception();
      under_way_.clear();
      if (action.is_transfer()) attempt(action);
    }
    if (is_of_a_micro_batch(action) && last_actions_[action.micro_batch] == &action)
      under_way_.erase(action.micro_batch);
  }

  void finish() {
    if (courier_) courier_->finish();
    if (shards_ && learns_) shards_->end_gradients();
    if (fault_) std::rethrow_exception(fault_);
  }

 private:
  void attempt(const Action& action) {
    const int64_t block = action.blocks.first;
    if (action.verb == Verb::gather) return shards_->gather(block);
    if (action.verb == Verb::release) return shards_->release(block);
    if (action.verb == Verb::reduce) return shards_->reduce(block);
    if (!pass_.micro_batches[action.micro_batch].tokens.defined()) return;
    if (action.verb == Verb::receive) return courier_->receive(action, buffer_for(action));
    if (action.verb == Verb::offload) return courier_->offload(action.micro_batch);
    if (action.verb != Verb::send) return compute(action);
    if (action.cargo == Cargo::tokens) return courier_->send(action, buffer_for(action));
    courier_->send(action, fault_ ? buffer_for(action).zero_() : traversal(action).hand_over(action.cargo));
  }

  Traversal& traversal(const Action& action) {
    return under_way_.try_emplace(action.micro_batch, pass_, action.micro_batch).first->second;
  }

  /// Tokens go straight from one batch into the other.
  Tensor buffer_for(const Action& action) const {
    const Batch& batch = pass_.micro_batches[action.micro_batch];
    if (action.cargo == Cargo::tokens) return batch.tokens;
    const ModelConfig& config = pass_.model.config();
    const int64_t made_by = action.blocks.first - (action.cargo == Cargo::hidden ? 1 : 0);
    return batch.tokens.new_empty({batch.rows_after(made_by, config.layers), config.hidden}, at::kFloat);
  }

  void compute(const Action& action) {
    const bool takes_cargo =
        courier_ && (action.verb == Verb::forward || action.verb == Verb::input_gradient);
    const Tensor cargo = takes_cargo ? courier_->take(action.micro_batch) : Tensor();
    if (fault_) return;
    if (cargo.defined()) traversal(action).accept(action, cargo);
    if (shards_) {
      for (const int64_t block : action.used_blocks(pass_.model.has_tied_head())) shards_->await(block);
    }

    const double start = pass_.timings ? settled_time() : 0;
    {
      const Meter::Span span =
          meter_ ? meter_->detail(name_of(action.verb), {action.micro_batch, action.blocks.first})
                 : Meter::Span(nullptr, {}, false);
      if (shards_ && action.adds_gradients()) {
        for (const int64_t block : action.used_blocks(pass_.model.has_tied_head()))
          shards_->open_gradient(block);
      }
      traversal(action).perform(action);
    }
    if (pass_.timings) pass_.timings->push_back({action, start, settled_time()});
  }

  double settled_time() const {
    synchronize_compute(pass_.model.device());
    return clock_.seconds();
  }

  const Pass& pass_;
  Meter* meter_;
  Meter clock_;
  bool learns_ = false;
  std::map<int64_t, const Action*> last_actions_;
  std::map<int64_t, Traversal> under_way_;
  std::optional<Courier> courier_;
  std::optional<Shards> shards_;
  std::exception_ptr fault_;
};

}  // namespace

void execute(const Program& program, std::span<const Pass> passes, Meter* meter) {
  std::deque<Execution> executions;
  for (const Pass& pass : passes) executions.emplace_back(program, pass, std::ssize(executions), meter);
  try {
    for (const Action& action : program) executions[action.model].perform(action);
  } catch (const std::exception& error) {
    // A first fault is kept for the end. This one has cut the transfers short.
    if (passes.front().mesh) passes.front().mesh->world.abandon(error.what());
    throw;
  }
  for (Execution& execution : executions) execution.finish();
}

}  // namespace burnish
