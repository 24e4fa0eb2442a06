#pragma once

#include <ATen/core/Generator.h>

#include <functional>

#include "burnish/core/archive.h"
#include "burnish/train/dataset.h"

namespace burnish {

/// The order in which an epoch visits the rows. A stream keeps its own.
struct RowOrder {
  enum class Kind {
    sequential,
    shuffle_per_epoch,  ///< Shuffled from seed + epoch, as by transformers.
    shuffle_continued,  ///< Shuffled by one generator throughout, as by TRL's RL trainers.
    by_length,          ///< Shuffled, then sorted by length within each 50 batches.
  };

  Kind kind = Kind::sequential;
  uint64_t seed = 0;
  int64_t batch_rows = 1;
};

/// Serves a dataset's rows, epoch after epoch.
class DataLoader {
 public:
  DataLoader(Dataset& dataset, RowOrder order);

  /// Returns the next `count` rows. Near an epoch's end it returns the largest multiple of `unit` that is
  /// left. If that is 0, it starts the next epoch.
  std::vector<Example> take(int64_t count, int64_t unit);

  /// Drops the rest of the epoch.
  void end_epoch();

  /// Only the epoch and the position are stored, because the order follows from the seed.
  void serialize(const Archive& archive);

 private:
  void start_epoch();
  void sort_by_length();
  std::vector<Example> take_from_epoch(int64_t count, int64_t unit);

  Dataset& dataset_;
  std::optional<int64_t> size_;
  RowOrder order_;
  at::Generator generator_;
  std::vector<int64_t> rows_;
  std::vector<int64_t> lengths_;
  int64_t epoch_ = -1;
  int64_t position_ = 0;
};

/// Calls `visit` with all of a dataset's rows in order, `count` at a time.
void for_each_batch(Dataset& dataset, int64_t count,
                    const std::function<void(const std::vector<Example>&)>& visit);

}  // namespace burnish
