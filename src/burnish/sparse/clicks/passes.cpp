#include "burnish/sparse/clicks/passes.h"

namespace burnish::sparse {
namespace {

void require_same_data(const World& world, const std::vector<ClickStep>& steps) {
  uint64_t digest = 0;
  for (const ClickStep& step : steps) digest = derive_key(digest, step.batch.digest);
  const std::string own = std::to_string(digest);
  for (const std::string& other : world.all().gather(own, "comparing the ranks' data")) {
    require(other == own,
            "The ranks read different rows. Give each the whole dataset, and it takes its share.");
  }
}

}  // namespace

PassReader::PassReader(ClickFeed feed, Table& table, int64_t most_steps)
    : feed_(std::move(feed)), table_(table), steps_left_(most_steps) {
  start_reading();
}

std::vector<ClickStep> PassReader::next() {
  std::vector<ClickStep> steps;
  table_.world().together("reading clicks", [&] { steps = reading_.get(); });
  require_same_data(table_.world(), steps);
  start_reading();
  table_.route(requests_of(steps));
  return steps;
}

void PassReader::start_reading() {
  const auto job = [this] { return read(); };
  reading_ = table_.options().prefetch ? worker_.start(job) : std::async(std::launch::deferred, job);
}

std::vector<ClickStep> PassReader::read() {
  std::vector<ClickStep> steps;
  for (; steps_left_ > 0 && std::ssize(steps) < table_.options().pass_steps; --steps_left_) {
    std::optional<ClickBatch> batch = feed_.next();
    if (!batch) break;
    auto request = table_.prepare(std::exchange(batch->keys, {}));
    batch->labels = batch->labels.to(table_.device());
    batch->numbers = batch->numbers.to(table_.device());
    steps.push_back({*std::move(batch), std::move(request)});
  }
  return steps;
}

Requests requests_of(const std::vector<ClickStep>& steps) {
  Requests requests;
  for (const ClickStep& step : steps) requests.push_back(step.request);
  return requests;
}

}  // namespace burnish::sparse
