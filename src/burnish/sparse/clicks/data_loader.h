#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "burnish/sparse/clicks/examples.h"
#include "burnish/sparse/request.h"
#include "burnish/sparse/table.h"

namespace burnish::sparse {

/// Returns a dataset's next block, or null at its end. Any thread may call it, but not concurrently.
using BlockReader = std::function<std::shared_ptr<Examples>()>;

/// Returns a reader that starts at the beginning of a dataset.
using ClickDataset = std::function<BlockReader()>;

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
  /// A checksum of a sample of the global batch, used to check that all ranks read the same data.
  uint64_t digest = 0;
  DataPosition after;
  bool ends_day = false;
};

struct DataLoaderOptions {
  int64_t batch = 1;  ///< Over all ranks.
  int64_t rank = 0;
  int64_t ranks = 1;
  int64_t epochs = 1;
  int64_t shuffle_rows = 0;  ///< The size of the shuffle buffer, in examples.
  RandomKey seed = 0;
};

/// Splits a stream of blocks into batches. No batch spans two days or two epochs. Every rank reads the whole
/// stream, so the global batches depend on neither the number of ranks nor the block sizes.
class ClickDataLoader {
 public:
  ClickDataLoader(ClickDataset dataset, const DataLoaderOptions& options, DataPosition start = {});

  std::optional<ClickBatch> next();

 private:
  struct Row {
    std::shared_ptr<const Examples> block;
    int64_t number;
  };
  enum class Boundary { none, day, epoch };

  void start_epoch();
  void fill_shuffle_buffer();
  ClickBatch take(int64_t count);

  ClickDataset dataset_;
  DataLoaderOptions options_;
  DataPosition position_;
  BlockReader reader_;
  Row unread_{};      ///< The next row to enter the shuffle buffer.
  int64_t read_ = 0;  ///< How many rows of this epoch have entered it.
  int64_t day_ = 0;
  std::deque<Row> ready_;
  Boundary boundary_ = Boundary::none;  ///< The boundary that follows the ready rows.
};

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
  void start_reading();
  std::vector<ClickStep> read();

  ClickDataLoader loader_;
  Table& table_;
  int64_t steps_left_;
  std::future<std::vector<ClickStep>> reading_;
  BackgroundThread thread_;  ///< Declared last, so that its destructor waits first.
};

LookupRequests requests_of(const std::vector<ClickStep>& steps);

}  // namespace burnish::sparse
