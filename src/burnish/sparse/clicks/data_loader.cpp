#include "burnish/sparse/clicks/data_loader.h"

#include <c10/util/accumulate.h>

#include <array>
#include <numeric>

namespace burnish::sparse {

std::vector<Examples> exchange_blocks(const Examples& own, const std::vector<int64_t>& sizes,
                                      int64_t first_row, const Group& ranks) {
  constexpr std::string_view operation = "exchanging clicks";
  const int64_t count = ranks.size();
  require(std::ssize(sizes) == count && sizes[ranks.rank()] == own.size(), "The blocks' sizes are wrong.");
  std::vector<int64_t> starts(count);
  std::exclusive_scan(sizes.begin(), sizes.end(), starts.begin(), first_row);
  const auto first_for = [&](int64_t rank, int64_t block) {
    return (rank + count - starts[block] % count) % count;
  };

  std::string bytes;
  std::vector<int64_t> sent;
  for (int64_t rank = 0; rank < count; ++rank) {
    const std::string shard = serialize(own, first_for(rank, ranks.rank()), count).bytes;
    bytes += shard;
    sent.push_back(std::ssize(shard));
  }
  const std::vector<int64_t> ones(count, 1);
  const Tensor lengths = at::empty({count}, at::kLong);
  ranks.all_to_all(lengths, ones, to_tensor(sent), ones, operation).wait();
  const std::vector<int64_t> received = to_vector<int64_t>(lengths);
  const Tensor all = at::empty({c10::sum_integers(received)}, at::kByte);
  ranks
      .all_to_all(all, received, at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).clone(), sent,
                  operation)
      .wait();

  std::vector<Examples> shards;
  const auto* next = static_cast<const char*>(all.data_ptr());
  for (int64_t block = 0; block < count; next += received[block++]) {
    Examples& shard =
        shards.emplace_back(deserialize({next, next + received[block]}, own.slots, own.numerics));
    shard.first = first_for(ranks.rank(), block);
    shard.on_other_ranks = sizes[block] - shard.size();
  }
  return shards;
}

ClickDataLoader::ClickDataLoader(ClickDataset dataset, const DataLoaderOptions& options, DataPosition start)
    : dataset_(std::move(dataset)), options_(options), position_(start) {}

std::optional<ClickDataLoader::Selection> ClickDataLoader::next() {
  if (position_.epoch >= options_.epochs) return {};
  if (!reader_) start_epoch();
  // Read one extra row, to learn whether this batch is the last of its day or epoch.
  while (std::ssize(ready_) <= options_.batch && boundary_ == Boundary::none) fill_shuffle_buffer();
  require(read_ > 0, "The dataset has no rows.");
  require(!ready_.empty(), "The checkpoint comes after {} rows of the dataset, which now has only {}.",
          position_.examples, read_);

  Selection selection{.slots = block_->slots, .numerics = block_->numerics};
  ClickBatch& batch = selection.batch;
  batch.all_examples = std::min(options_.batch, std::ssize(ready_));
  for (int64_t taken = 0; taken < batch.all_examples; ++taken, ready_.pop_front()) {
    if (ready_.front().block) selection.rows.push_back(std::move(ready_.front()));
  }
  position_.examples += batch.all_examples;
  if (ready_.empty()) {
    batch.ends_day = day_ != 0;
    if (std::exchange(boundary_, Boundary::none) == Boundary::epoch) {
      position_ = {position_.epoch + 1, 0};
      reader_ = nullptr;
    }
  }
  batch.after = position_;
  return selection;
}

void ClickDataLoader::start_epoch() {
  reader_ = dataset_();
  block_ = nullptr;
  read_ = 0;
}

void ClickDataLoader::read_block() {
  const std::shared_ptr<const Examples> block = reader_();
  if (!block) {
    boundary_ = Boundary::epoch;
    return;
  }
  const int64_t ranks = options_.ranks;
  require(block->first >= 0 && block->first < ranks &&
              block->size() == (block->all_examples() - block->first + ranks - 1) / ranks,
          "A block of the dataset is not a shard for {} ranks.", ranks);
  require(!block_ || (block->slots == block_->slots && block->numerics == block_->numerics),
          "The dataset's blocks differ in their columns.");
  block_ = block;
  read_in_block_ = 0;
}

void ClickDataLoader::fill_shuffle_buffer() {
  const int64_t window = options_.shuffle_rows > 0 ? options_.shuffle_rows : options_.batch;
  const int64_t first = read_;
  std::vector<Row> rows;
  for (;; ++read_, ++read_in_block_) {
    while (boundary_ == Boundary::none && (!block_ || read_in_block_ == block_->all_examples())) read_block();
    if (boundary_ == Boundary::none && !rows.empty() && block_->day != day_) boundary_ = Boundary::day;
    if (boundary_ != Boundary::none || std::ssize(rows) == window) break;
    day_ = block_->day;
    const bool is_own = read_in_block_ % options_.ranks == block_->first;
    rows.push_back({is_own ? block_ : nullptr, read_in_block_ / options_.ranks});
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

ClickBatch collate(const ClickDataLoader::Selection& selection) {
  const std::vector<ClickDataLoader::Row>& rows = selection.rows;
  const int64_t examples = std::ssize(rows);
  const int64_t slots = selection.slots;
  const int64_t numerics = selection.numerics;
  ClickBatch batch = selection.batch;
  batch.keys.examples = examples;
  batch.labels = at::empty({examples}, at::kFloat);
  batch.dense_features = at::empty({examples, numerics}, at::kFloat);
  float* const labels = data_of<float>(batch.labels);
  float* const dense_features = data_of<float>(batch.dense_features);

  std::vector<int64_t> next(slots + 1);
  bool is_one_each = true;
  for (int64_t example = 0; example < examples; ++example) {
    const auto& [block, number] = rows[example];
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
      const auto& [block, number] = rows[start + i];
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
  return batch;
}

PassReader::PassReader(ClickDataLoader loader, Table& table, int64_t max_steps)
    : loader_(std::move(loader)), table_(table), steps_left_(max_steps) {
  start_reading();
}

std::vector<ClickStep> PassReader::next() {
  std::vector<ClickStep> steps;
  table_.world().run_synchronized("reading clicks", [&] { steps = reading_.get(); });
  start_reading();
  table_.route(requests_of(steps));
  return steps;
}

void PassReader::start_reading() {
  std::shared_future<Selections> selected = std::async(std::launch::deferred, [this] {
    Selections selections;
    table_.world().run_synchronized("reading clicks", [&] { selections = select(); });
    return selections;
  });
  // With several ranks the dataset runs collectives, so this thread reads it. An error waits in the future.
  if (table_.world().size() > 1) selected.wait();
  auto job = [this, selected = std::move(selected)]() mutable {
    return prepare(std::exchange(selected, {}).get());
  };
  reading_ = table_.options().prefetch ? thread_.start(std::move(job))
                                       : std::async(std::launch::deferred, std::move(job));
}

PassReader::Selections PassReader::select() {
  Selections selections;
  for (; steps_left_ > 0 && std::ssize(selections) < table_.options().pass_steps; --steps_left_) {
    std::optional<ClickDataLoader::Selection> selection = loader_.next();
    if (!selection) break;
    selections.push_back(*std::move(selection));
  }
  return selections;
}

std::vector<ClickStep> PassReader::prepare(const Selections& selections) const {
  std::vector<ClickStep> steps;
  for (const ClickDataLoader::Selection& selection : selections) {
    ClickBatch batch = collate(selection);
    auto request = table_.prepare(std::exchange(batch.keys, {}));
    batch.labels = batch.labels.to(table_.device());
    batch.dense_features = batch.dense_features.to(table_.device());
    steps.push_back({std::move(batch), std::move(request)});
  }
  return steps;
}

LookupRequests requests_of(const std::vector<ClickStep>& steps) {
  LookupRequests requests;
  for (const ClickStep& step : steps) requests.push_back(step.request);
  return requests;
}

}  // namespace burnish::sparse
