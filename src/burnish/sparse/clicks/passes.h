#pragma once

#include "burnish/sparse/clicks/feed.h"
#include "burnish/sparse/table.h"

namespace burnish::sparse {

/// A batch on the device, with its keys routed.
struct ClickStep {
  ClickBatch batch;
  std::shared_ptr<Request> request;
};

/// Gives a feed's batches a pass at a time, and has a thread read and deduplicate the next pass meanwhile.
class PassReader {
 public:
  /// It stops after `most_steps`.
  PassReader(ClickFeed feed, Table& table, int64_t most_steps = INT64_MAX);
  PassReader(const PassReader&) = delete;
  PassReader& operator=(const PassReader&) = delete;

  /// Empty at the end. All ranks call it together, and a fault in the data is thrown on all.
  std::vector<ClickStep> next();

 private:
  void start_reading();
  std::vector<ClickStep> read();

  ClickFeed feed_;
  Table& table_;
  int64_t steps_left_;
  std::future<std::vector<ClickStep>> reading_;
  Worker worker_;  ///< Last, so that it is waited for first.
};

Requests requests_of(const std::vector<ClickStep>& steps);

}  // namespace burnish::sparse
