#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "burnish/sparse/clicks/examples.h"
#include "burnish/sparse/request.h"
#include "burnish/sparse/table.h"

namespace burnish::sparse {

/// Returns a dataset's next block, or null at its end. With one rank any thread may call it, but not
/// concurrently. With several it returns this rank's shard of the block, and only the training thread calls
/// it, so that it may run collectives.
using BlockReader = std::function<std::shared_ptr<Examples>()>;

/// Returns a reader that starts at the beginning of a dataset.
using ClickDataset = std::function<BlockReader()>;

/// Each rank gives a whole block, which may be empty, and gets its shard of every rank's block. The blocks
/// have these `sizes`, and follow each other from `first_row` of the dataset. Row i goes to rank i % ranks.
std::vector<Examples> exchange_blocks(const Examples& own, const std::vector<int64_t>& sizes,
                                      int64_t first_row, const Group& ranks);

/// A position in the data that does not depend on the batch size or the number of ranks.
struct DataPosition {
  int64_t epoch = 0;
  int64_t examples = 0;
};

/// This rank's part of a global batch, on the host. It may be empty.
struct ClickBatch {
  SparseFeatures keys;
  Tensor labels;             ///< [examples] float32
  Tensor dense_features;     ///< [examples, numerics] float32
  int64_t all_examples = 0;  ///< Over all ranks.
  DataPosition after;
  bool ends_day = false;
};

struct DataLoaderOptions {
  int64_t batch = 1;  ///< Over all ranks.
  int64_t ranks = 1;
  int64_t epochs = 1;
  int64_t shuffle_rows = 0;  ///< The size of the shuffle buffer, in examples.
  RandomKey seed = 0;
};

/// Splits a stream of blocks into batches. No batch spans two days or two epochs. Every rank shuffles the
/// numbers of all the rows, and keeps those of each global batch that are in its shards. So the global
/// batches depend on neither the number of ranks nor the block sizes.
class ClickDataLoader {
 public:
  struct Row {
    std::shared_ptr<const Examples> block;  ///< Null if another rank holds the row.
    int64_t number;
  };

  /// This rank's rows of a global batch, which `collate` copies into the batch's tensors.
  struct Selection {
    std::vector<Row> rows;
    int64_t slots = 0;
    int64_t numerics = 0;
    ClickBatch batch;
  };

  ClickDataLoader(ClickDataset dataset, const DataLoaderOptions& options, DataPosition start = {});

  std::optional<Selection> next();

 private:
  enum class Boundary { none, day, epoch };

  void start_epoch();
  void fill_shuffle_buffer();
  void read_block();

  ClickDataset dataset_;
  DataLoaderOptions options_;
  DataPosition position_;
  BlockReader reader_;
  std::shared_ptr<const Examples> block_;  ///< The last block that was read.
  int64_t read_in_block_ = 0;              ///< How many of its rows have entered the shuffle buffer.
  int64_t read_ = 0;                       ///< How many rows of this epoch have entered it.
  int64_t day_ = 0;
  std::deque<Row> ready_;
  Boundary boundary_ = Boundary::none;  ///< The boundary that follows the ready rows.
};

ClickBatch collate(const ClickDataLoader::Selection& selection);

/// A batch on the device, with its keys routed.
struct ClickStep {
  ClickBatch batch;
  std::shared_ptr<LookupRequest> request;
};

/// Returns a data loader's batches one pass at a time, while a background thread reads and deduplicates the
/// next pass.
class PassReader {
 public:
  /// The reader stops after `max_steps` batches.
  PassReader(ClickDataLoader loader, Table& table, int64_t max_steps = INT64_MAX);
  PassReader(const PassReader&) = delete;
  PassReader& operator=(const PassReader&) = delete;

  /// Returns the next pass, or nothing at the end. All ranks must call it together, and an error in the data
  /// is thrown on all of them.
  std::vector<ClickStep> next();

 private:
  using Selections = std::vector<ClickDataLoader::Selection>;

  void start_reading();
  Selections select();
  std::vector<ClickStep> prepare(const Selections& selections) const;

  ClickDataLoader loader_;
  Table& table_;
  int64_t steps_left_;
  std::future<std::vector<ClickStep>> reading_;
  BackgroundThread thread_;  ///< Declared last, so that its destructor waits first.
};

LookupRequests requests_of(const std::vector<ClickStep>& steps);

}  // namespace burnish::sparse
