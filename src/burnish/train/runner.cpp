#include "burnish/train/runner.h"

#include <c10/util/ScopeExit.h>

#include "burnish/core/memory.h"
#include "burnish/train/job.h"

namespace burnish {

Scores on_host(const Scores& scores) {
  Scores host;
  for (const auto field : score_fields) {
    if ((scores.*field).defined()) host.*field = (scores.*field).to(at::kCPU);
  }
  return host;
}

Scores Runner::score(const Model& model, std::span<const Sequence> sequences, float temperature, Tape* tape) {
  return run(model, sequences, {.temperature = temperature}, Mode::evaluate, tape).scores;
}

Tensor Runner::values(const Model& model, std::span<const Sequence> sequences, Tape* tape) {
  const Objective none;
  Outcome outcome;
  retrying([&] {
    outcome = perform(
        {.model = model, .sequences = sequences, .objective = none, .tape = tape, .scores_tokens = false},
        mesh_, limits_, meter_);
  });
  return outcome.scores.values;
}

Outcome Runner::run(const Model& model, std::span<const Sequence> sequences, const Objective& objective,
                    Mode mode, Tape* tape) {
  const bool learns = mode == Mode::learn;
  const int64_t trained = learns ? std::ssize(sequences) - objective.untrained : 0;
  Outcome outcome;
  const auto work = [&] {
    if (learns) dropout_key_ = derive_key(dropout_key_, 0);
    outcome = perform({model, sequences, objective, tape, trained, dropout_key_}, mesh_, limits_, meter_);
  };
  retrying(work, learns ? &model : nullptr);
  return outcome;
}

void Runner::retrying(const std::function<void()>& work, const Model* learner) {
  // Only the outermost call knows all that must be done again.
  if (std::exchange(is_retrying_, true)) return work();
  const auto finish = c10::make_scope_exit([&] { is_retrying_ = false; });
  for (const RandomKey first_key = dropout_key_;; dropout_key_ = first_key) {
    try {
      return mesh_.world.together("running the model", work);
    } catch (const std::exception& error) {
      if (!is_out_of_memory(error) || mesh_.world.has_failed()) throw;
    }
    require(limits_.shrink(),
            "The device ran out of memory even for one sequence at a time. Lower max_length or "
            "max_completion_length, train a LoRA adapter (use_peft), or free memory on the device.");
    tape_.release();
    meter_.count("out_of_memory_retries");
    if (learner) learner->weights().zero_gradients();
  }
}

}  // namespace burnish
