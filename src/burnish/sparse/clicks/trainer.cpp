#include "burnish/sparse/clicks/trainer.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include "burnish/sparse/clicks/metrics.h"

namespace burnish::sparse {
namespace {

PendingFile tensor_file(const std::string& name, const NamedTensors& tensors) {
  PendingFile file{name};
  for (const auto& named : tensors) {
    file.tensors.push_back(
        {named.first, named.second.sizes().vec(), at::kFloat, [held = named.second] { return held.cpu(); }});
  }
  return file;
}

}  // namespace

ClickTrainer::ClickTrainer(const ClickOptions& options, at::Device device, const World& world)
    : options_(checked(options)), table_(options.table_of_model(), device, world), model_(options, device) {}

bool ClickTrainer::train(const ClickDataset& dataset, const ClickObserver& observer) {
  const auto clear_on_exit = c10::make_scope_exit([&] { table_.cache().clear_queue(); });
  const int64_t first_step = step_;
  PassReader reader(make_loader(dataset, /*training=*/true), table_,
                    options_.max_steps > 0 ? options_.max_steps - step_ : INT64_MAX);
  const auto next_pass = [&] {
    std::vector<ClickStep> pass;
    save_if_it_fails(observer, step_ > first_step, [&] {
      pass = reader.next();
      table_.world().run_synchronized("planning a pass", [&] { table_.cache().enqueue(requests_of(pass)); });
    });
    return pass;
  };

  // One pass trains while the rows of the next are fetched, and the one after that is read.
  for (std::vector<ClickStep> pass = next_pass(), next; !pass.empty(); pass = std::move(next)) {
    next = next_pass();
    for (const ClickStep& step : pass) {
      const bool stops = train_step(step, observer.wants_stop());
      const bool is_last = next.empty() && &step == &pass.back();
      end_step(step.batch, is_last, observer);
      if (is_last) return true;
      if (stops || (options_.save_steps > 0 && step_ % options_.save_steps == 0)) observer.save();
      if (stops) return false;
    }
  }
  return true;
}

bool ClickTrainer::train_step(const ClickStep& step, bool wants_stop) {
  const ClickBatch& batch = step.batch;
  const c10::AutoGradMode with_gradients(true);
  const Tensor pooled = table_.look_up(step.request, /*training=*/true).requires_grad_();
  const Tensor loss = at::binary_cross_entropy_with_logits(model_.logits(pooled, batch.dense_features),
                                                           batch.labels, {}, {}, at::Reduction::Sum);
  loss.backward();

  const c10::NoGradGuard no_gradients;
  const Tensor shared = at::cat({std::exchange(model_.weights().mutable_grad(), {}), loss.view({1}),
                                 loss.new_full({1}, wants_stop ? 1 : 0)});
  table_.world().all().all_reduce(shared, "adding up the dense gradients").wait();
  const Tensor gradient = shared.slice(0, 0, -2).div_(batch.all_examples);
  const std::vector<float> read = to_vector<float>(at::cat({shared.slice(0, -2), gradient.norm().view({1})}));
  require(std::isfinite(read[0] + read[2]),
          "At step {} the loss or its gradient is not finite. Lower learning_rate and sparse_learning_rate.",
          step_ + 1);

  // The table gets the gradient of the summed loss, so a row's update does not shrink as the batch grows.
  table_.backward_and_update(step.request, {pooled.grad(), batch.labels});
  model_.update(gradient);

  const auto examples = static_cast<double>(batch.all_examples);
  since_log_.add({{"loss", read[0] / examples}}, examples);
  since_start_.add({{"train_loss", read[0] / examples}}, examples);
  ++step_;
  examples_ += batch.all_examples;
  position_ = batch.after;
  return read[1] > 0;
}

void ClickTrainer::save_if_it_fails(const ClickObserver& observer, bool has_progress,
                                    const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception&) {
    if (has_progress && !table_.world().has_failed()) observer.save();
    throw;
  }
}

void ClickTrainer::end_step(const ClickBatch& batch, bool is_last, const ClickObserver& observer) {
  const auto is_due = [&](int64_t steps) { return steps > 0 && step_ % steps == 0; };
  const bool ends_day = batch.ends_day || is_due(options_.shrink_steps);
  if (ends_day) table_.shrink();
  if (options_.export_steps > 0 && (ends_day || is_last || is_due(options_.export_steps))) {
    const char* kind = ends_day || table_.export_state().written_id.empty() ? "base" : "delta";
    save_if_it_fails(observer, /*has_progress=*/true, [&] { observer.export_rows(kind); });
  }
  if (is_last)
    table_.world().run_synchronized("storing a table's rows", [&] { table_.cache().flush_and_trim(); });
  if (is_last || is_due(options_.logging_steps)) log(observer);
  if (is_due(options_.eval_steps)) save_if_it_fails(observer, /*has_progress=*/true, observer.evaluate);
}

void ClickTrainer::log(const ClickObserver& observer) {
  Metrics metrics = std::exchange(since_log_, {}).means();
  metrics.merge(table_.report());
  metrics["examples"] = static_cast<double>(examples_);
  metrics["epoch"] = static_cast<double>(position_.epoch);
  observer.log(metrics);
}

Metrics ClickTrainer::totals() const {
  Metrics metrics = since_start_.means();
  metrics["examples"] = static_cast<double>(examples_);
  return metrics;
}

ClickDataLoader ClickTrainer::make_loader(const ClickDataset& dataset, bool training) const {
  const World& world = table_.world();
  const int64_t batch = options_.per_device_train_batch_size;
  DataLoaderOptions options{options_.per_device_eval_batch_size.value_or(batch) * world.size(), world.size()};
  if (!training) return {dataset, options};
  options.batch = batch * world.size();
  options.epochs = options_.max_steps > 0 ? INT64_MAX : options_.num_train_epochs;
  options.shuffle_rows = options_.shuffle_rows.value_or(0);
  options.seed = purpose_key(options_.table.seed, Purpose::shuffling);
  return {dataset, options, position_};
}

void ClickTrainer::for_each_prediction(const ClickDataset& dataset,
                                       const std::function<void(const Tensor&, const ClickBatch&)>& take) {
  const c10::NoGradGuard no_gradients;
  PassReader reader(make_loader(dataset, /*training=*/false), table_);
  for (std::vector<ClickStep> pass = reader.next(); !pass.empty(); pass = reader.next()) {
    for (const ClickStep& step : pass) {
      take(model_.logits(table_.look_up(step.request, /*training=*/false), step.batch.dense_features),
           step.batch);
    }
  }
  table_.cache().flush_and_trim();
}

Metrics ClickTrainer::evaluate(const ClickDataset& dataset) {
  ClickMetrics scores;
  for_each_prediction(
      dataset, [&](const Tensor& logits, const ClickBatch& batch) { scores.add(logits, batch.labels); });
  return scores.total(table_.world().all());
}

void ClickTrainer::predict(const ClickDataset& dataset, const std::function<void(const Tensor&)>& take) {
  for_each_prediction(dataset, [&](const Tensor& logits, const ClickBatch& batch) {
    const std::vector<Tensor> shards =
        table_.world().all().gather(logits.sigmoid().cpu(), "gathering predictions");
    // Row i of the dataset is on rank i % ranks, and every batch starts with a row of rank 0.
    const Tensor all = at::empty({batch.all_examples}, at::kFloat);
    for (int64_t rank = 0; rank < std::ssize(shards); ++rank)
      all.slice(0, rank, batch.all_examples, std::ssize(shards)).copy_(shards[rank]);
    take(all);
  });
}

void ClickTrainer::save(const std::string& kind, Destination destination) {
  StateDict weights;
  model_.serialize_weights(Archive::saving(weights));
  destination.files.push_back(tensor_file("dense.safetensors", weights.tensors));
  if (kind != "checkpoint") {
    export_table(table_, kind, destination);
    return;
  }
  StateDict run;
  serialize_progress(Archive::saving(run));
  destination.files.push_back(tensor_file("state-dense.safetensors", run.tensors));
  destination.values.update(run.values);
  save_table(table_, destination);
}

void ClickTrainer::load(const std::filesystem::path& folder, bool resumes) {
  StateDict loaded = load_table(table_, folder);
  try {
    model_.serialize_weights(Archive::loading(loaded));
    if (loaded.values["table"]["kind"] == "checkpoint" || resumes)
      serialize_progress(Archive::loading(loaded));
  } catch (const Error& error) {
    fail("{} does not fit this model: {}.", folder.string(), error.what());
  }
  if (!resumes) rewind();
}

void ClickTrainer::rewind() {
  step_ = examples_ = 0;
  position_ = {};
  since_log_ = since_start_ = {};
  // A new run exports to a new folder, so its first export must be a base.
  table_.export_state().written_id.clear();
}

void ClickTrainer::serialize_progress(const Archive& archive) {
  model_.serialize_optimizer(archive["optimizer"]);
  archive.value("step", step_);
  archive.value("examples", examples_);
  archive.value("position.epoch", position_.epoch);
  archive.value("position.examples", position_.examples);
  since_log_.serialize(archive["since_log"]);
  since_start_.serialize(archive["since_start"]);
}

}  // namespace burnish::sparse
