#include "burnish/sparse/clicks/data_loader.h"

#include <array>
#include <numeric>

namespace burnish::sparse {
namespace {

void require_same_data(const World& world, const std::vector<ClickStep>& steps) {
  uint64_t digest = 0;
  for (const ClickStep& step : steps) digest = derive_key(digest, step.batch.digest);
  const std::string own = std::to_string(digest);
  for (const std::string& other : world.all().gather(own, "comparing the ranks' data")) {
    require(other == own,
            "The ranks read different rows. Give every rank the whole dataset, and each will take its own "
            "part of every batch.");
  }
}

}  // namespace

ClickDataLoader::ClickDataLoader(ClickDataset dataset, const DataLoaderOptions& options, DataPosition start)
    : dataset_(std::move(dataset)), options_(options), position_(start) {}

std::optional<ClickBatch> ClickDataLoader::next() {
  if (position_.epoch >= options_.epochs) return {};
  if (!reader_) start_epoch();
  // Read one extra row, to learn whether this batch is the last of its day or epoch.
  while (std::ssize(ready_) <= options_.batch && boundary_ == Boundary::none) fill_shuffle_buffer();
  require(read_ > 0, "The dataset has no rows.");
  require(!ready_.empty(), "The checkpoint comes after {} rows of the dataset, which now has only {}.",
          position_.examples, read_);

  ClickBatch batch = take(std::min(options_.batch, std::ssize(ready_)));
  position_.examples += batch.all_examples;
  if (ready_.empty()) {
    batch.ends_day = day_ != 0;
    if (std::exchange(boundary_, Boundary::none) == Boundary::epoch) {
      position_ = {position_.epoch + 1, 0};
      reader_ = nullptr;
    }
  }
  batch.after = position_;
  return batch;
}

void ClickDataLoader::start_epoch() {
  reader_ = dataset_();
  unread_ = {};
  read_ = 0;
}

void ClickDataLoader::fill_shuffle_buffer() {
  const int64_t window = options_.shuffle_rows > 0 ? options_.shuffle_rows : options_.batch;
  const int64_t first = read_;
  std::vector<Row> rows;
  for (;; ++read_, ++unread_.number) {
    while (boundary_ == Boundary::none && (!unread_.block || unread_.number == unread_.block->size())) {
      unread_ = {reader_(), 0};
      if (!unread_.block) boundary_ = Boundary::epoch;
    }
    if (boundary_ == Boundary::none && !rows.empty() && unread_.block->day != day_) boundary_ = Boundary::day;
    if (boundary_ != Boundary::none || std::ssize(rows) == window) break;
    day_ = unread_.block->day;
    rows.push_back(unread_);
  }
  if (options_.shuffle_rows > 0) {
    const RandomKey stream = derive_key(derive_key(options_.seed, position_.epoch), first);
    for (size_t left = rows.size(); left > 1; --left)
      std::swap(rows[left - 1], rows[derive_key(stream, left) % left]);
  }
  // A resumed run skips the rows that it has already trained on.
  const int64_t seen = std::clamp<int64_t>(position_.examples - first, 0, std::ssize(rows));
  std::move(rows.begin() + seen, rows.end(), std::back_inserter(ready_));
  if (ready_.empty() && boundary_ == Boundary::day) boundary_ = Boundary::none;
}

ClickBatch ClickDataLoader::take(int64_t count) {
  const int64_t slots = ready_.front().block->slots;
  const int64_t numerics = ready_.front().block->numerics;
  const auto first = ready_.begin() + count * options_.rank / options_.ranks;
  const int64_t examples = ready_.begin() + count * (options_.rank + 1) / options_.ranks - first;
  ClickBatch batch{.keys = {.examples = examples},
                   .labels = at::empty({examples}, at::kFloat),
                   .dense_features = at::empty({examples, numerics}, at::kFloat),
                   .all_examples = count};
  float* const labels = data_of<float>(batch.labels);
  float* const dense_features = data_of<float>(batch.dense_features);

  std::vector<int64_t> next(slots + 1);
  bool is_one_each = true;
  for (int64_t example = 0; example < examples; ++example) {
    const auto& [block, number] = first[example];
    require(block->slots == slots && block->numerics == numerics,
            "The dataset's blocks differ in their columns.");
    labels[example] = block->labels[number];
    std::copy_n(block->dense_features.data() + number * numerics, numerics,
                dense_features + example * numerics);
    const uint32_t* const bounds = &block->offsets[number * slots];
    for (int64_t slot = 0; slot < slots; ++slot) {
      next[slot + 1] += bounds[slot + 1] - bounds[slot];
      is_one_each &= bounds[slot + 1] - bounds[slot] == 1;
    }
  }
  std::partial_sum(next.begin(), next.end(), next.begin());

  batch.keys.keys = at::empty({next.back()}, at::kLong);
  if (!is_one_each) batch.keys.offsets = at::full({slots * examples + 1}, next.back(), at::kLong);
  int64_t* const keys = data_of<int64_t>(batch.keys.keys);
  int64_t* const offsets = data_of<int64_t>(batch.keys.offsets);
  // Copy a few examples at a time, because the slots' ranges are often a power of two apart and map to the
  // same cache sets.
  constexpr int64_t tile = 16;
  for (int64_t start = 0; start < examples; start += tile) {
    const int64_t size = std::min(tile, examples - start);
    std::array<const uint32_t*, tile> bounds{};
    std::array<const uint64_t*, tile> sources{};
    for (int64_t i = 0; i < size; ++i) {
      const auto& [block, number] = first[start + i];
      bounds[i] = &block->offsets[number * slots];
      sources[i] = block->keys.data();
    }
    for (int64_t slot = 0; slot < slots; ++slot) {
      int64_t to = next[slot];
      for (int64_t i = 0; i < size; ++i) {
        if (offsets != nullptr) offsets[slot * examples + start + i] = to;
        for (uint32_t at = bounds[i][slot]; at < bounds[i][slot + 1]; ++at)
          keys[to++] = static_cast<int64_t>(sources[i][at]);
      }
      next[slot] = to;
    }
  }
  for (int64_t example = 0; example < count && options_.ranks > 1; ++example) {
    const auto& [block, number] = ready_[example];
    const uint32_t at = block->offsets[number * slots];
    batch.digest = derive_key(batch.digest + block->day,
                              at < block->offsets[(number + 1) * slots] ? block->keys[at] : 0);
  }
  ready_.erase(ready_.begin(), ready_.begin() + count);
  return batch;
}

PassReader::PassReader(ClickDataLoader loader, Table& table, int64_t max_steps)
    : loader_(std::move(loader)), table_(table), steps_left_(max_steps) {
  start_reading();
}

std::vector<ClickStep> PassReader::next() {
  std::vector<ClickStep> steps;
  table_.world().run_synchronized("reading clicks", [&] { steps = reading_.get(); });
  require_same_data(table_.world(), steps);
  start_reading();
  table_.route(requests_of(steps));
  return steps;
}

void PassReader::start_reading() {
  const auto job = [this] { return read(); };
  reading_ = table_.options().prefetch ? thread_.start(job) : std::async(std::launch::deferred, job);
}

std::vector<ClickStep> PassReader::read() {
  std::vector<ClickStep> steps;
  for (; steps_left_ > 0 && std::ssize(steps) < table_.options().pass_steps; --steps_left_) {
    std::optional<ClickBatch> batch = loader_.next();
    if (!batch) break;
    auto request = table_.prepare(std::exchange(batch->keys, {}));
    batch->labels = batch->labels.to(table_.device());
    batch->dense_features = batch->dense_features.to(table_.device());
    steps.push_back({*std::move(batch), std::move(request)});
  }
  return steps;
}

LookupRequests requests_of(const std::vector<ClickStep>& steps) {
  LookupRequests requests;
  for (const ClickStep& step : steps) requests.push_back(step.request);
  return requests;
}

}  // namespace burnish::sparse
