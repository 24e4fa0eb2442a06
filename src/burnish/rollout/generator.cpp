#include "burnish/rollout/generator.h"

#include <bit>

#include "burnish/program/composing.h"
#include "burnish/program/cutting.h"
#include "burnish/program/flops.h"
#include "burnish/program/packing.h"
#include "burnish/rollout/relay.h"
#include "burnish/rollout/scheduler.h"

namespace burnish {
namespace {

// Rows that pad a decode step write to the start of the tape.
constexpr int64_t spare_tape_rows = ops::page_tokens;

// A pipeline fills and drains once a burst, and a sequence that ends in one is decoded to its end in vain.
constexpr int64_t pipeline_burst = 16;

Scheduler make_scheduler(const Rollout& rollout, std::span<const Tokens> prompts) {
  const int64_t positions = rollout.model.config().learned_positions;
  Scheduler::Demand demand{.group = rollout.options.num_generations,
                           .own_tokens = rollout.options.max_completion_length - 1};
  if (positions > 0) demand.own_tokens = std::min(demand.own_tokens, positions);
  for (const Tokens& prompt : prompts) {
    require(!prompt.empty(), "A prompt has no tokens, so there is nothing to continue.");
    require(
        positions == 0 || std::ssize(prompt) < positions,
        "A prompt of {} tokens leaves no room to answer in the model's {} positions. Set max_prompt_length.",
        prompt.size(), positions);
    demand.prompt_lengths.push_back(std::ssize(prompt));
  }
  const int64_t most_pages = rollout.limits.cache_bytes / (cache_bytes(rollout.model) * ops::page_tokens);
  return {std::move(demand), rollout.limits.live_sequences, most_pages};
}

class Generator {
 public:
  Generator(const Rollout& rollout, std::span<const Tokens> prompts, int64_t first_prompt)
      : rollout_(rollout),
        prompts_(prompts),
        first_prompt_(first_prompt),
        group_(rollout.options.num_generations),
        scheduler_(make_scheduler(rollout, prompts)),
        decoding_{.model = rollout.model,
                  .rule = rollout.options.rule(),
                  .meter = rollout.meter,
                  .tape = reserve_tape()},
        completions_(prompts.size() * group_) {
    // Only now, since the tape may have had to give up memory for it.
    decoding_.cache = make_cache(rollout.model, scheduler_.page_count());
  }

  std::vector<Completion> run() {
    while (!scheduler_.done()) {
      prefill(scheduler_.admit_prompts());
      scheduler_.start_waiting();
      if (!scheduler_.live().empty()) decode();
    }
    return std::move(completions_);
  }

 private:
  /// The most tokens that a completion of this prompt may have.
  int64_t room(int64_t prompt) const {
    const int64_t positions = rollout_.model.config().learned_positions;
    const int64_t asked = rollout_.options.max_completion_length;
    return positions == 0 ? asked : std::min(asked, positions - std::ssize(prompts_[prompt]));
  }

  Tape* reserve_tape() const {
    if (rollout_.tape == nullptr) return nullptr;
    const Limits& limits = rollout_.limits;
    int64_t rows = spare_tape_rows;
    int64_t prompt_rows = 0;
    int64_t prefilled = limits.micro_batch_tokens;
    for (int64_t prompt = 0; prompt < std::ssize(prompts_); ++prompt) {
      const int64_t length = std::ssize(prompts_[prompt]);
      rows += length + group_ * (room(prompt) - 1);
      prompt_rows += length;
      prefilled = std::max(prefilled, length);
    }
    // A micro-batch of prompts holds its records beside the tape until it stores them.
    prefilled = std::min(prefilled, prompt_rows);
    const int64_t left =
        limits.cache_bytes - scheduler_.page_count() * ops::page_tokens * cache_bytes(rollout_.model);
    rollout_.tape->reserve(rollout_.model, rows,
                           std::min(limits.tape_bytes, left / (rows + prefilled) * rows));
    return rollout_.tape->layers() > 0 ? rollout_.tape : nullptr;
  }

  DecodeRow row_of(int64_t sequence) const {
    const Completion& completion = completions_[sequence];
    const Tokens& prompt = prompts_[sequence / group_];
    const bool is_taped = decoding_.tape != nullptr && !completion.tokens.empty();
    return {.prompt = prompt,
            .completion = completion.tokens,
            .key = derive_key(derive_key(rollout_.key, first_prompt_ + sequence / group_), sequence % group_),
            .pages = scheduler_.pages(sequence),
            .tape_row = is_taped ? completion.tape_rows[prompt.size() + completion.tokens.size() - 1] : 0};
  }

  /// Returns whether the sequence goes on.
  bool append(int64_t sequence, int64_t token, float log_prob) {
    Completion& completion = completions_[sequence];
    completion.tokens.push_back(static_cast<Token>(token));
    completion.log_probs.push_back(log_prob);
    completion.stopped = rollout_.options.stop_token_ids.contains(completion.tokens.back());
    if (rollout_.on_token) rollout_.on_token(first_prompt_ * group_ + sequence, completion.tokens.back());
    if (!completion.stopped && std::ssize(completion.tokens) < room(sequence / group_)) return true;
    if (decoding_.tape)
      completion.tape_rows.resize(prompts_[sequence / group_].size() + completion.tokens.size() - 1);
    scheduler_.finish(sequence);
    return false;
  }

  void prefill(const std::vector<int64_t>& prompts) {
    if (prompts.empty()) return;
    std::vector<Sequence> sequences;
    std::vector<int64_t> samples;
    for (const int64_t prompt : prompts) {
      const Tokens& tokens = prompts_[prompt];
      sequences.push_back({.tokens = tokens, .outputs = {static_cast<int32_t>(tokens.size() - 1)}});
      for (int64_t sample = 0; sample < group_; ++sample) samples.push_back(prompt * group_ + sample);
    }
    const int64_t stages = rollout_.mesh.pipeline.size();
    std::vector<Range> runs = cut_micro_batches(sequences, rollout_.limits.micro_batch_tokens);
    if (std::ssize(runs) < stages) runs = cut_evenly(sequences, stages);
    std::erase_if(runs, [](Range run) { return run.size() == 0; });
    std::vector<Batch> batches;
    ops::Sampled all;
    on_every_stage(rollout_.mesh, [&] {
      for (const Range run : runs) {
        batches.push_back(prompt_batch(std::span(prompts).subspan(run.first, run.size()),
                                       pack(std::span(sequences).subspan(run.first, run.size()))));
      }
      all.tokens = batches.front().tokens.new_empty({1, std::ssize(samples)});
      all.log_probs = at::empty_like(all.tokens, at::kFloat);
    });
    append_all(samples, from_last_stage(decoding_, rollout_.mesh, /*steps=*/1, std::ssize(samples),
                                        [&] { return read_prompts(prompts, runs, batches, all); }));
  }

  Batch prompt_batch(std::span<const int64_t> prompts, const Packed& packed) {
    Batch batch = make_batch(rollout_.model, packed);
    batch.paging = prompt_paging(prompts, packed);
    if (decoding_.tape) batch.tape_rows = assign_tape_rows(prompts, packed);
    return batch;
  }

  /// Takes runs of prompts through the model and into the cache, and samples their completions' first tokens.
  ops::Sampled read_prompts(std::span<const int64_t> prompts, const std::vector<Range>& runs,
                            const std::vector<Batch>& batches, const ops::Sampled& all) const {
    const Model& model = rollout_.model;
    const Readout readout = [&](int64_t index, const Tensor& state) {
      const Range run = runs[index];
      const ops::Sampled sampled = sample_first_tokens(
          prompts.subspan(run.first, run.size()), model.heads().logits(model.context(batches[index]), state));
      const Range samples{run.first * group_, run.end * group_};
      samples.of(all.tokens[0]).copy_(sampled.tokens);
      samples.of(all.log_probs[0]).copy_(sampled.log_probs);
      return Tensor();
    };
    const Mesh* pipeline = rollout_.mesh.is_pipeline() ? &rollout_.mesh : nullptr;
    const Program program = prompts_program(std::ssize(batches));
    const std::array passes{Pass{model, batches, readout, decoding_.tape, pipeline}};
    execute(program, passes, &rollout_.meter);
    rollout_.meter.count_flops(count_flops(program, passes));
    return all;
  }

  Program prompts_program(int64_t micro_batches) const {
    Program program;
    std::vector<Route> routes;
    for (int64_t index = 0; index < micro_batches; ++index) {
      burnish::append(program, decoding_.program(index));
      routes.push_back({index, rollout_.model.block_count()});
    }
    return rollout_.mesh.is_pipeline() ? compose_pass(rollout_.model, rollout_.mesh, routes, /*learns=*/false)
                                       : program;
  }

  Paging prompt_paging(std::span<const int64_t> prompts, const Packed& packed) const {
    std::vector<int64_t> slots;
    std::vector<int64_t> rows;
    for (size_t index = 0; index < prompts.size(); ++index) {
      const std::vector<int64_t>& pages = scheduler_.prompt_pages(prompts[index]);
      for (int64_t position = 0; position < std::ssize(packed.rows[index]); ++position) {
        slots.push_back(pages[position / ops::page_tokens] * ops::page_tokens + position % ops::page_tokens);
        rows.push_back(packed.rows[index][position]);
      }
    }
    const at::Device device = rollout_.model.device();
    return {.layers = decoding_.cache, .slots = to_tensor(slots, device), .rows = to_tensor(rows, device)};
  }

  /// Gives rows of the tape to the packed prompts and to their longest completions, and returns the prompts'.
  Tensor assign_tape_rows(std::span<const int64_t> prompts, const Packed& packed) {
    const int64_t first = std::exchange(next_tape_row_, next_tape_row_ + std::ssize(packed.tokens));
    for (size_t index = 0; index < prompts.size(); ++index) {
      for (int64_t sample = 0; sample < group_; ++sample) {
        std::vector<int32_t>& rows = completions_[prompts[index] * group_ + sample].tape_rows;
        for (const int32_t row : packed.rows[index]) rows.push_back(first + row);
        for (int64_t own = 1; own < room(prompts[index]); ++own) rows.push_back(next_tape_row_++);
      }
    }
    return at::arange(first, first + std::ssize(packed.tokens),
                      at::device(rollout_.model.device()).dtype(at::kLong));
  }

  ops::Sampled sample_first_tokens(std::span<const int64_t> prompts, const Tensor& logits) const {
    std::vector<DecodeRow> rows;
    std::vector<int64_t> keys;
    std::vector<int64_t> positions;
    for (const int64_t prompt : prompts) {
      for (int64_t sample = 0; sample < group_; ++sample) {
        rows.push_back(row_of(prompt * group_ + sample));
        keys.push_back(static_cast<int64_t>(rows.back().key));
        positions.push_back(std::ssize(prompts_[prompt]));
      }
    }
    const at::Device device = rollout_.model.device();
    const ops::SamplerInputs inputs{
        .logits = logits.unsqueeze(1).expand({-1, group_, -1}).contiguous().flatten(0, 1),
        .keys = to_tensor(keys, device),
        .positions = to_tensor(positions, device),
        .seen = seen_tokens(decoding_, rows, std::ssize(rows))};
    return ops::sample(rollout_.model.backend(), inputs, decoding_.rule);
  }

  void decode() {
    const std::vector<int64_t> live = scheduler_.live();
    const int64_t burst = rollout_.mesh.is_pipeline() ? pipeline_burst : rollout_.limits.decode_burst;
    int64_t steps = rollout_.on_token ? 1 : std::min(burst, ops::page_tokens);
    std::vector<DecodeRow> rows;
    for (const int64_t sequence : live) {
      rows.push_back(row_of(sequence));
      steps = std::min(steps, room(sequence / group_) - std::ssize(completions_[sequence].tokens));
    }
    if (rollout_.mesh.is_pipeline()) {
      return append_all(live,
                        decode_in_relay(decoding_, rollout_.mesh, rows, scheduler_.table_width(), steps));
    }
    // A device that runs ahead of the host is bound by launches, not rows, so few shapes, each a graph, serve
    // best. MPS has no graphs.
    const bool use_graph = rollout_.options.cuda_graphs && burst > 1 && !rollout_.model.device().is_mps();
    const auto padded_rows = static_cast<int64_t>(use_graph ? std::bit_ceil(live.size()) : live.size());
    if (!step_ || step_->rows() != padded_rows)
      step_.emplace(decoding_, padded_rows, scheduler_.table_width(), use_graph);
    const Meter::Span span = rollout_.meter.detail("decode");
    append_all(live, step_->run(rows, steps));
  }

  /// Reads tokens [steps, rows] from the device. Those that follow a sequence's end are dropped.
  void append_all(const std::vector<int64_t>& sequences, const ops::Sampled& sampled) {
    const std::vector<int64_t> tokens = to_vector<int64_t>(sampled.tokens);
    const std::vector<float> log_probs = to_vector<float>(sampled.log_probs);
    const int64_t stride = sampled.tokens.size(1);
    for (int64_t row = 0; row < std::ssize(sequences); ++row) {
      for (int64_t place = row; place < std::ssize(tokens); place += stride) {
        if (!append(sequences[row], tokens[place], log_probs[place])) break;
      }
    }
  }

  const Rollout& rollout_;
  std::span<const Tokens> prompts_;
  int64_t first_prompt_;
  int64_t group_;
  Scheduler scheduler_;
  Decoding decoding_;
  std::vector<Completion> completions_;
  int64_t next_tape_row_ = spare_tape_rows;
  std::optional<DecodeStep> step_;
};

}  // namespace

std::function<std::vector<Completion>()> prepare_generation(const Rollout& rollout,
                                                            std::span<const Tokens> prompts,
                                                            int64_t first_prompt) {
  return
      [generator = std::make_shared<Generator>(rollout, prompts, first_prompt)] { return generator->run(); };
}

}  // namespace burnish
