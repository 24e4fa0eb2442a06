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
    reseeded,   ///< Shuffled from seed + epoch, as by transformers.
    continued,  ///< Shuffled by one generator throughout, as by TRL's RL trainers.
    by_length,  ///< Shuffled, then sorted by length within stretches of 50 batches.
  };

  Kind kind = Kind::sequential;
  uint64_t seed = 0;
  int64_t batch_rows = 1;
};

/// Serves a dataset's rows, epoch after epoch.
class Feed {
 public:
  Feed(Dataset& dataset, RowOrder order);

  /// The next `count` rows. Near an epoch's end it gives the largest multiple of `unit` that is left, and if
  /// that is none it starts the next epoch.
  std::vector<Example> take(int64_t count, int64_t unit);

  /// Drops the rest of the epoch.
  void end_epoch();

  /// One position for the whole run: the order of the rows follows from the seed and the epoch.
  void carry(const Archive& archive);

  Dataset& dataset() const { return dataset_; }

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
