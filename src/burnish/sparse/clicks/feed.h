#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "burnish/sparse/clicks/examples.h"
#include "burnish/sparse/request.h"

namespace burnish::sparse {

/// Gives a dataset's next block, or null at its end. Any thread may call it, but one at a time.
using BlockReader = std::function<std::shared_ptr<Examples>()>;

/// Starts to read a dataset from its beginning.
using ClickDataset = std::function<BlockReader()>;

/// A place in the data, which means the same with any batch size and number of ranks.
struct DataPosition {
  int64_t epoch = 0;
  int64_t examples = 0;
};

/// This rank's share of a step's examples, on the host. It may be empty.
struct ClickBatch {
  Keys keys;
  Tensor labels;             ///< [examples] float32
  Tensor numbers;            ///< [examples, numerics] float32
  int64_t all_examples = 0;  ///< Over all ranks.
  uint64_t digest = 0;       ///< Of a sample of what all ranks have, to tell that they read the same data.
  DataPosition after;
  bool ends_day = false;
};

struct FeedOptions {
  int64_t batch = 1;  ///< Over all ranks.
  int64_t rank = 0;
  int64_t ranks = 1;
  int64_t epochs = 1;
  int64_t shuffle_rows = 0;  ///< Each run of so many examples is shuffled.
  RandomKey seed = 0;
};

/// Cuts a stream of blocks into batches, none of which spans two days or epochs. Every rank reads the whole
/// stream, so the batches depend on neither the ranks nor the blocks.
class ClickFeed {
 public:
  ClickFeed(ClickDataset dataset, const FeedOptions& options, DataPosition start = {});

  std::optional<ClickBatch> next();

 private:
  struct Row {
    std::shared_ptr<const Examples> block;
    int64_t number;
  };
  enum class Edge { none, day, epoch };

  void start_epoch();
  void read_window();
  ClickBatch take(int64_t count);

  ClickDataset dataset_;
  FeedOptions options_;
  DataPosition position_;
  BlockReader reader_;
  Row unread_{};      ///< The next row to join a window.
  int64_t read_ = 0;  ///< Rows of this epoch that have.
  int64_t day_ = 0;
  std::deque<Row> ready_;
  Edge edge_ = Edge::none;  ///< What comes after the ready rows.
};

}  // namespace burnish::sparse
