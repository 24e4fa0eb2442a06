#include "burnish/train/model_runner.h"

#include <c10/util/ScopeExit.h>

#include "burnish/core/memory.h"
#include "burnish/program/schedule_search.h"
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

}  // namespace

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
    const PassRequest request{
        .sequences = sequences,
        .num_with_backward = is_training ? std::ssize(sequences) - loss.num_forward_only : 0,
        .keep_together = loss.keep_together,
        .dropout_key = dropout_key_,
        .tape = tape};
    output =
        run_pass(model, request, loss, /*uses_language_head=*/static_cast<bool>(model.heads().language()));
  };
  retry_on_oom(work, is_training ? &model : nullptr);
  return output;
}

ModelOutput ModelRunner::run_pass(const Model& model, PassRequest request, const Loss& loss,
                                  bool uses_language_head) {
  mesh_.check(model);
  request.tape = agree_on_tape(request, mesh_);
  std::optional<LocalPass> pass;
  mesh_.world.run_synchronized("planning a pass", [&] {
    pass.emplace(model, plan_pass(model, mesh_, limits_, request), request, loss, uses_language_head);
  });
  mesh_.world.run_synchronized("taking a batch through the model",
                               [&] { pass->run(mesh_, limits_, profiler_); });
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
