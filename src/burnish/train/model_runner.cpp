#include "burnish/train/model_runner.h"

#include <c10/util/ScopeExit.h>

#include "burnish/core/memory.h"
#include "burnish/program/packing.h"
#include "burnish/program/schedule_search.h"
#include "burnish/train/balance_loss.h"
#include "burnish/train/head_and_loss.h"

namespace burnish {
namespace {

/// Computes this rank's share of a pass. Its results are zero for the other ranks' shares.
class LocalPass {
 public:
  LocalPass(const Model& model, PassPlan plan, const PassRequest& request, const Loss& loss,
            bool uses_language_head)
      : model_(model), plan_(std::move(plan)), tape_(request.tape), loss_(loss) {
    const at::Device device = model.device();
    const auto zeros = [&](at::IntArrayRef shape) {
      return at::zeros(shape, at::device(device).dtype(at::kFloat));
    };
    result_.loss = zeros({});
    if (uses_language_head)
      result_.outputs = {.log_probs = zeros({plan_.outputs}),
                         .entropy = zeros({plan_.outputs}),
                         .is_argmax = zeros({plan_.outputs})};
    if (model.heads().has_values())
      result_.outputs.values =
          zeros({plan_.outputs, model.options().head == "scores" ? model.options().num_labels : 1});

    for (const MicroBatch& micro_batch : plan_.micro_batches) {
      const auto sequences = micro_batch.sequences.of(request.sequences);
      const bool needs_sequences = !loss.per_token && !sequences.empty();
      chunks_.push_back({.outputs = micro_batch.outputs,
                         .sequences = micro_batch.sequences,
                         .by_sequence = needs_sequences ? outputs_by_sequence(sequences, device) : Ragged()});
      targets_.push_back(uses_language_head && !sequences.empty() ? to_tensor(micro_batch.targets, device)
                                                                  : Tensor());
    }
  }

  /// Whether some per-device batch is divided among micro-batches.
  bool splits_batches(std::span<const Sequence> sequences) const {
    std::map<int32_t, const MicroBatch*> holders;
    for (const MicroBatch& micro_batch : plan_.micro_batches) {
      for (const Sequence& sequence : micro_batch.sequences.of(sequences)) {
        if (holders.try_emplace(sequence.batch, &micro_batch).first->second != &micro_batch) return true;
      }
    }
    return false;
  }

  /// Adds a module's auxiliary losses to the pass. `balance` may be null. Its picks are counted in this pass
  /// if `counts_picks`.
  void add_auxiliary_losses(std::span<const Sequence> sequences, BalanceLoss* balance, bool counts_picks) {
    if (balance) result_.aux_loss = at::zeros_like(result_.loss);
    for (size_t index = 0; index < plan_.batches.size(); ++index) {
      ModuleBatch& batch = plan_.batches[index].for_module;
      batch.needs_router_logits = balance != nullptr;
      batch.needs_own_loss = loss_.own_loss_weight != 0;
      const auto own = plan_.micro_batches[index].sequences.of(sequences);
      batch.auxiliary_loss = [=, this](const Tensor& router_logits, const Tensor& own_loss) {
        Tensor total = own_loss.defined() ? loss_.own_loss_weight * own_loss : at::zeros_like(result_.loss);
        if (balance) {
          if (counts_picks) balance->count(own, router_logits);
          const Tensor share = balance->share(own, router_logits);
          result_.aux_loss.add_(share.detach() / balance->batches());
          total = total + model_.module()->traits.router_aux_loss_coef * loss_.batch_weight * share;
        }
        result_.loss.add_(total.detach());
        return total;
      };
    }
  }

  void run(const Mesh& mesh, const MemoryLimits& limits, Profiler& profiler) {
    const Readout readout = [&](int64_t index, const Tensor& hidden) {
      return read_out(index, hidden, limits.head_chunk_tokens);
    };
    execute(plan_.program,
            {model_, plan_.batches, readout, tape_, &mesh, is_timed(mesh) ? &timings_ : nullptr}, &profiler);
  }

  /// Sums the ranks' results.
  ModelOutput all_reduce(const Mesh& mesh, Profiler& profiler) const {
    std::vector<Tensor> tensors{result_.loss};
    if (result_.aux_loss.defined()) tensors.push_back(result_.aux_loss);
    for (const auto field : token_output_fields) {
      if ((result_.outputs.*field).defined()) tensors.push_back(result_.outputs.*field);
    }
    mesh.world.all().all_reduce_coalesced(tensors, "sharing scores");
    if (is_timed(mesh)) profiler.note(pipeline_metrics(model_, mesh, timings_, trained_micro_batches()));
    return result_;
  }

 private:
  int64_t trained_micro_batches() const {
    return std::count_if(plan_.micro_batches.begin(), plan_.micro_batches.end(),
                         [](const MicroBatch& one) { return one.is_training; });
  }

  bool is_timed(const Mesh& mesh) const {
    return mesh.is_pipeline() && mesh.pipeline_options.enable_timer && trained_micro_batches() > 0;
  }

  Tensor read_out(int64_t index, const Tensor& hidden, int64_t head_chunk_tokens) const {
    const LossChunk& chunk = chunks_[index];
    const HeadAndLoss heads(model_, plan_.batches[index], hidden, targets_[index], loss_.temperature,
                            head_chunk_tokens);
    const HeadAndLoss::Result result = plan_.micro_batches[index].is_training
                                           ? heads.forward_backward(loss_, chunk)
                                           : heads.forward(loss_, chunk);
    if (result.loss.defined()) result_.loss.add_(result.loss);
    for (const auto field : token_output_fields) {
      if ((result.outputs.*field).defined())
        chunk.outputs.of(result_.outputs.*field).copy_(result.outputs.*field);
    }
    return result.hidden_gradient;
  }

  const Model& model_;
  PassPlan plan_;
  Tape* tape_;
  const Loss& loss_;
  std::vector<LossChunk> chunks_;
  std::vector<Tensor> targets_;
  std::vector<Timing> timings_;
  ModelOutput result_;
};

bool has_balance_loss(const Model& model, const Loss& loss) {
  return model.module() && model.module()->traits.router_aux_loss_coef != 0 && loss.batch_weight != 0;
}

}  // namespace

Metrics ModelOutput::metrics() const {
  Metrics all{{"loss", number(loss)}};
  if (aux_loss.defined()) all["aux_loss"] = number(aux_loss);
  return all;
}

TokenOutputs ModelRunner::score(const Model& model, std::span<const Sequence> sequences, float temperature) {
  return run(model, sequences, {.temperature = temperature}, Mode::evaluate).outputs;
}

Tensor ModelRunner::values(const Model& model, std::span<const Sequence> sequences, Tape* tape) {
  ModelOutput output;
  retry_on_oom([&] {
    output = run_pass(model, {.sequences = sequences, .tape = tape}, {}, /*uses_language_head=*/false);
  });
  return output.outputs.values;
}

ModelOutput ModelRunner::run(const Model& model, std::span<const Sequence> sequences, const Loss& loss,
                             Mode mode, Tape* tape) {
  const bool is_training = mode == Mode::train;
  ModelOutput output;
  const auto work = [&] {
    if (is_training) dropout_key_ = derive_key(dropout_key_, 0);
    // Every sequence has a gradient from the balance loss.
    const int64_t forward_only = has_balance_loss(model, loss) ? 0 : loss.num_forward_only;
    const PassRequest request{.sequences = sequences,
                              .num_with_backward = is_training ? std::ssize(sequences) - forward_only : 0,
                              .keep_together = loss.keep_together,
                              .dropout_key = dropout_key_,
                              .tape = tape};
    output = run_pass(model, request, loss, /*uses_language_head=*/!model.heads().is_classifier());
  };
  retry_on_oom(work, is_training ? &model : nullptr);
  return output;
}

ModelOutput ModelRunner::run_pass(const Model& model, PassRequest request, const Loss& loss,
                                  bool uses_language_head) {
  mesh_.check(model);
  std::vector<Sequence> prepared;
  if (restricts_packing(model)) {
    prepared.assign(request.sequences.begin(), request.sequences.end());
    for_model(prepared, model);
    request.sequences = prepared;
  }
  request.tape = agree_on_tape(request, mesh_);
  const auto plan = [&](std::optional<LocalPass>& pass, const PassRequest& wanted, const Loss& its_loss,
                        bool uses_head) {
    mesh_.world.run_synchronized("planning a pass", [&] {
      pass.emplace(model, plan_pass(model, mesh_, limits_, wanted), wanted, its_loss, uses_head);
    });
  };
  const auto run = [&](LocalPass& pass) {
    mesh_.world.run_synchronized("taking a batch through the model",
                                 [&] { pass.run(mesh_, limits_, profiler_); });
  };
  std::optional<LocalPass> pass;
  plan(pass, request, loss, uses_language_head);

  std::optional<BalanceLoss> balance;
  if (has_balance_loss(model, loss) && !prepared.empty())
    balance.emplace(model.module()->traits, prepared, model.device());
  // A batch's picks must all be counted before any of its gradients, which may take a forward pass of its
  // own.
  const bool counts_first = balance && (mesh_.world.size() > 1 || pass->splits_batches(prepared));
  if (counts_first) {
    const Loss no_loss;
    std::optional<LocalPass> counting;
    plan(counting,
         {.sequences = prepared,
          .dropout_key = request.dropout_key,
          .has_dropout = request.num_with_backward > 0},
         no_loss, /*uses_head=*/false);
    counting->add_auxiliary_losses(prepared, &*balance, /*counts_picks=*/true);
    run(*counting);
    mesh_.world.all().all_reduce_coalesced({balance->picks()}, "counting the experts' tokens");
  }
  if (model.module()) pass->add_auxiliary_losses(prepared, balance ? &*balance : nullptr, !counts_first);
  run(*pass);
  return pass->all_reduce(mesh_, profiler_);
}

void ModelRunner::release_rollout_memory() {
  session_.reset();
  tape_.release();
}

void ModelRunner::retry_on_oom(const std::function<void()>& work, const Model* trained) {
  // Only the outermost call knows everything that must be repeated.
  if (std::exchange(is_retrying_, true)) return work();
  const auto finish = c10::make_scope_exit([&] { is_retrying_ = false; });
  for (const RandomKey first_key = dropout_key_;; dropout_key_ = first_key) {
    try {
      return mesh_.world.run_synchronized("running the model", work);
    } catch (const std::exception& error) {
      if (!is_out_of_memory(error) || mesh_.world.has_failed()) throw;
    }
    require(limits_.shrink(),
            "The device ran out of memory even for one sequence at a time. Lower max_length or "
            "max_completion_length, train a LoRA adapter (use_peft), or free memory on the device.");
    release_rollout_memory();
    profiler_.count("out_of_memory_retries");
    if (trained) trained->weights().zero_gradients();
  }
}

}  // namespace burnish
