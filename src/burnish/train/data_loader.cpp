#include "burnish/train/data_loader.h"

#include <ATen/CPUGeneratorImpl.h>

#include <numeric>

#include "burnish/core/error.h"
#include "burnish/core/tensor.h"

namespace burnish {
namespace {

std::vector<int64_t> consecutive(int64_t first, int64_t count) {
  std::vector<int64_t> rows(count);
  std::iota(rows.begin(), rows.end(), first);
  return rows;
}

std::vector<Example> fetch_numbered(Dataset& dataset, const std::vector<int64_t>& rows) {
  std::vector<Example> examples = rows.empty() ? std::vector<Example>() : dataset.fetch(rows);
  for (size_t index = 0; index < examples.size(); ++index) examples[index].row = rows.at(index);
  return examples;
}

}  // namespace

DataLoader::DataLoader(Dataset& dataset, RowOrder order)
    : dataset_(dataset),
      size_(dataset.size()),
      order_(order),
      generator_(at::detail::createCPUGenerator(order.seed)) {
  start_epoch();
}

void DataLoader::start_epoch() {
  ++epoch_;
  position_ = 0;
  if (!size_) dataset_.set_epoch(epoch_);
  if (!size_ || order_.kind == RowOrder::Kind::sequential) return;
  if (order_.kind != RowOrder::Kind::shuffle_continued) generator_.set_current_seed(order_.seed + epoch_);
  rows_ = to_vector<int64_t>(at::randperm(*size_, generator_, at::kLong));
  if (order_.kind == RowOrder::Kind::by_length) sort_by_length();
}

void DataLoader::sort_by_length() {
  if (lengths_.empty()) {
    for_each_batch(dataset_, 1024, [&](const std::vector<Example>& examples) {
      for (const Example& example : examples) {
        int64_t& length = lengths_.emplace_back();
        for (const Sequence& sequence : example.sequences) length += std::ssize(sequence.tokens);
      }
    });
  }
  const int64_t count = std::ssize(rows_);
  const int64_t window = order_.batch_rows * std::clamp<int64_t>(count / (4 * order_.batch_rows), 1, 50);
  for (int64_t first = 0; first < count; first += window) {
    std::stable_sort(rows_.begin() + first, rows_.begin() + std::min(first + window, count),
                     [&](int64_t one, int64_t other) { return lengths_[one] > lengths_[other]; });
  }
}

std::vector<Example> DataLoader::take_from_epoch(int64_t count, int64_t unit) {
  if (size_) count = std::min(count, (*size_ - position_) / unit * unit);
  std::vector<int64_t> rows = consecutive(position_, count);
  if (!rows_.empty()) std::copy_n(rows_.begin() + position_, count, rows.begin());
  std::vector<Example> examples = fetch_numbered(dataset_, rows);
  position_ += std::ssize(examples);
  examples.resize(examples.size() / unit * unit);
  return examples;
}

std::vector<Example> DataLoader::take(int64_t count, int64_t unit) {
  std::vector<Example> examples = take_from_epoch(count, unit);
  if (!examples.empty()) return examples;
  start_epoch();
  examples = take_from_epoch(count, unit);
  require(!examples.empty(), "The training data has fewer rows than the {} that a batch needs.", unit);
  return examples;
}

void DataLoader::serialize(const Archive& archive) {
  int64_t epoch = epoch_;
  int64_t position = position_;
  archive.value("epoch", epoch);
  archive.value("position", position);
  require(position <= size_.value_or(position), "it stands at row {} of a larger dataset", position);
  if (epoch != epoch_) {
    generator_.set_current_seed(order_.seed);
    epoch_ = order_.kind == RowOrder::Kind::shuffle_continued ? -1 : epoch - 1;
    while (epoch_ < epoch) start_epoch();
  }
  position_ = position;
}

void DataLoader::end_epoch() {
  if (position_ > 0) start_epoch();
}

void for_each_batch(Dataset& dataset, int64_t count,
                    const std::function<void(const std::vector<Example>&)>& visit) {
  const std::optional<int64_t> size = dataset.size();
  for (int64_t first = 0;; first += count) {
    const auto examples =
        fetch_numbered(dataset, consecutive(first, size ? std::min(count, *size - first) : count));
    if (!examples.empty()) visit(examples);
    if (std::ssize(examples) < count) return;
  }
}

}  // namespace burnish
