#include "burnish/train/model_runner.h"

#include <c10/util/ScopeExit.h>

#include <deque>
#include <numeric>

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
            Readouts readouts)
      : model_(model), plan_(std::move(plan)), tape_(request.tape), loss_(loss), readouts_(readouts) {
    const at::Device device = model.device();
    const auto zeros = [&](at::IntArrayRef shape) {
      return at::zeros(shape, at::device(device).dtype(at::kFloat));
    };
    result_.loss = zeros({});
    if (readouts.language_head)
      result_.outputs = {.log_probs = zeros({plan_.outputs}),
                         .entropy = zeros({plan_.outputs}),
                         .is_argmax = zeros({plan_.outputs})};
    if (loss.teacher_logits) result_.outputs.divergence = zeros({plan_.outputs});
    const int64_t labels = model.options().head == "scores" ? model.options().num_labels : 1;
    if (model.heads().has_values() || readouts.state_width > 0)
      result_.outputs.values = zeros({plan_.outputs, std::max(labels, readouts.state_width)});

    for (const MicroBatch& micro_batch : plan_.micro_batches) {
      const auto sequences = micro_batch.sequences.of(request.sequences);
      const bool needs_sequences = !loss.per_token && !sequences.empty();
      chunks_.push_back({.outputs = micro_batch.outputs,
                         .sequences = micro_batch.sequences,
                         .by_sequence = needs_sequences ? outputs_by_sequence(sequences, device) : Ragged()});
      targets_.push_back(readouts.language_head && !sequences.empty() ? to_tensor(micro_batch.targets, device)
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

  /// Adds the balance loss, which may be null, and a module's own auxiliary losses to the pass.
  void add_auxiliary_losses(std::span<const Sequence> sequences, BalanceLoss* balance) {
    balance_ = balance;
    for (size_t index = 0; index < plan_.batches.size(); ++index) {
      Batch& batch = plan_.batches[index];
      const MicroBatch& micro_batch = plan_.micro_batches[index];
      if (!batch.tokens.defined()) continue;
      const auto own = micro_batch.sequences.of(sequences);
      if (model_.module()) {
        add_module_losses(batch.for_module, own);
      } else if (balance) {
        batch.router_loss =
            &balance_parts_.emplace_back(*balance, own, micro_batch.rows, batch.tokens.numel());
        balance_parts_.back().picks = batch.expert_picks;
      }
    }
  }

  /// The picks must be replayed, or the pass must have run.
  void count_picks() {
    for (BalanceLoss::Part& part : balance_parts_) part.count();
  }

  void run(const Mesh& mesh, const MemoryLimits& limits, Profiler& profiler) {
    const Readout readout = [&](int64_t index, const Tensor& hidden) {
      return read_out(index, hidden, limits.head_chunk_tokens);
    };
    execute(plan_.program,
            {model_, plan_.batches, readout, tape_, &mesh, is_timed(mesh) ? &timings_ : nullptr}, &profiler);
    if (balance_ == nullptr) return;
    count_picks();
    result_.aux_loss = balance_->mean();
    result_.loss.add_(result_.aux_loss, balance_->weight());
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
  /// A module gives its routers' logits as [layers, the tokens of each sequence in turn, experts].
  void add_module_losses(ModuleBatch& batch, std::span<const Sequence> sequences) {
    BalanceLoss::Part* part = nullptr;
    if (balance_) {
      std::vector<std::vector<int32_t>> rows;
      int32_t tokens = 0;
      for (const Sequence& sequence : sequences) {
        std::vector<int32_t>& own = rows.emplace_back(sequence.inputs());
        std::iota(own.begin(), own.end(), std::exchange(tokens, tokens + static_cast<int32_t>(own.size())));
      }
      part = &balance_parts_.emplace_back(*balance_, sequences, rows, tokens);
    }
    batch.needs_router_logits = part != nullptr;
    batch.needs_own_loss = loss_.own_loss_weight != 0;
    batch.auxiliary_loss = [part, this](const Tensor& router_logits, const Tensor& own_loss) {
      Tensor total = own_loss.defined() ? loss_.own_loss_weight * own_loss : at::zeros_like(result_.loss);
      result_.loss.add_(total.detach());
      if (part == nullptr) return total;
      const Tensor probabilities = router_logits.softmax(2, at::kFloat).sum(0);
      part->picks = std::get<1>(router_logits.detach().topk(model_.routing().per_token)).transpose(0, 1);
      part->observe(/*layer=*/0, probabilities.detach());
      return total + (probabilities * part->gradient()).sum();
    };
  }

  int64_t trained_micro_batches() const {
    return std::count_if(plan_.micro_batches.begin(), plan_.micro_batches.end(),
                         [](const MicroBatch& one) { return one.is_training; });
  }

  bool is_timed(const Mesh& mesh) const {
    return mesh.is_pipeline() && mesh.pipeline_options.enable_timer && trained_micro_batches() > 0;
  }

  Tensor read_out(int64_t index, const Tensor& hidden, int64_t head_chunk_tokens) const {
    const LossChunk& chunk = chunks_[index];
    if (readouts_.state_width > 0) {
      chunk.outputs.of(result_.outputs.values).copy_(hidden);
      return {};
    }
    const HeadAndLoss heads(model_, plan_.batches[index], hidden, targets_[index], loss_, chunk,
                            head_chunk_tokens);
    const HeadAndLoss::Result result =
        plan_.micro_batches[index].is_training ? heads.forward_backward() : heads.forward();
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
  Readouts readouts_;
  std::vector<LossChunk> chunks_;
  std::vector<Tensor> targets_;
  std::vector<Timing> timings_;
  BalanceLoss* balance_ = nullptr;
  std::deque<BalanceLoss::Part> balance_parts_;
  ModelOutput result_;
};

bool has_balance_loss(const Model& model, const Loss& loss) {
  return model.routing().aux_loss_coef != 0 && loss.batch_weight != 0;
}

bool has_all_picks(const Sequence& sequence) {
  return sequence.expert_picks.defined() && sequence.expert_picks.size(0) == std::ssize(sequence.tokens);
}

/// The number of sequences in each batch, if the batches are consecutive and equal, and if each can be in one
/// micro-batch of one replica. Otherwise 0.
int64_t whole_batch_size(std::span<const Sequence> sequences, int64_t max_tokens, int64_t replicas) {
  const int64_t size = std::ranges::count(sequences, 0, &Sequence::batch);
  if (size == 0 || std::ssize(sequences) % (size * replicas) != 0) return 0;
  for (int64_t first = 0; first < std::ssize(sequences); first += size) {
    const auto batch = sequences.subspan(first, size);
    if (std::ranges::count(batch, first / size, &Sequence::batch) < size || packed_tokens(batch) > max_tokens)
      return 0;
  }
  return size;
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
  retry_on_oom([&] { output = run_pass(model, {.sequences = sequences, .tape = tape}, {}, {}); });
  return output.outputs.values;
}

Tensor ModelRunner::states(const Model& model, std::span<const Sequence> sequences, int64_t width) {
  ModelOutput output;
  retry_on_oom([&] { output = run_pass(model, {.sequences = sequences}, {}, {.state_width = width}); });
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
                              .replays_routing = loss.replays_routing,
                              .tape = tape};
    output = run_pass(model, request, loss, {.language_head = !model.heads().is_classifier()});
  };
  retry_on_oom(work, is_training ? &model : nullptr);
  return output;
}

ModelOutput ModelRunner::run_pass(const Model& model, PassRequest request, const Loss& loss,
                                  Readouts readouts) {
  mesh_.check(model);
  const bool balances = has_balance_loss(model, loss) && !request.sequences.empty();
  std::vector<Sequence> prepared;
  if (restricts_packing(model) || balances) {
    prepared.assign(request.sequences.begin(), request.sequences.end());
    for_model(prepared, model);
    for (Sequence& sequence : prepared) sequence.is_whole |= balances;
    request.sequences = prepared;
  }
  // A batch's picks must all be counted before any of its gradients. That takes a forward pass of its own,
  // unless they are replayed or the batch is in one micro-batch.
  const bool knows_picks =
      balances && request.replays_routing && std::ranges::all_of(prepared, has_all_picks);
  const int64_t batch_size =
      balances && !knows_picks && !mesh_.is_pipeline()
          ? whole_batch_size(prepared, limits_.micro_batch_tokens, mesh_.data_parallel.size())
          : 0;
  if (batch_size > 0) request.keep_together = batch_size;
  // The loss needs each sequence's last token in the tape, and the probabilities of all layers.
  if (balances && (!knows_picks || model.first_trained_block() > 1 || request.num_with_backward == 0))
    request.tape = nullptr;
  request.tape = agree_on_tape(request, mesh_);
  const auto plan = [&](std::optional<LocalPass>& pass, const PassRequest& wanted, const Loss& its_loss,
                        Readouts its_readouts) {
    mesh_.world.run_synchronized("planning a pass", [&] {
      pass.emplace(model, plan_pass(model, mesh_, limits_, wanted), wanted, its_loss, its_readouts);
    });
  };
  const auto run = [&](LocalPass& pass) {
    mesh_.world.run_synchronized("taking a batch through the model",
                                 [&] { pass.run(mesh_, limits_, profiler_); });
  };
  std::optional<LocalPass> pass;
  plan(pass, request, loss, readouts);

  std::optional<BalanceLoss> balance;
  if (balances) balance.emplace(model, prepared, loss.batch_weight);
  if (balances || model.module()) pass->add_auxiliary_losses(prepared, balance ? &*balance : nullptr);
  if (balance && knows_picks) {
    pass->count_picks();
    balance->finish_counting(mesh_.world.all());
  } else if (balance && batch_size == 0 && (mesh_.world.size() > 1 || pass->splits_batches(prepared))) {
    const Loss no_loss;
    std::optional<LocalPass> counting;
    plan(counting,
         {.sequences = prepared,
          .dropout_key = request.dropout_key,
          .has_dropout = request.num_with_backward > 0,
          .replays_routing = request.replays_routing},
         no_loss, {});
    counting->add_auxiliary_losses(prepared, &*balance);
    run(*counting);
    balance->finish_counting(mesh_.world.all());
  }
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
