#pragma once

#include <optional>
#include <vector>

#include "burnish/program/sequence.h"

namespace burnish {

/// A row of a dataset, as tokens.
struct Example {
  /// For SFT one, or several if packed; for DPO and reward models chosen, then rejected; for RL the prompt.
  /// The outputs are the positions that come before the tokens to learn.
  std::vector<Sequence> sequences;
  float margin = 0;
  int64_t row = 0;
};

class Dataset {
 public:
  virtual ~Dataset() = default;

  /// Nothing for a stream.
  virtual std::optional<int64_t> size() const = 0;

  /// A stream is asked for consecutive rows, from 0 again each epoch, and gives fewer at its end.
  virtual std::vector<Example> fetch(const std::vector<int64_t>& rows) = 0;

  /// Tells a stream which epoch the next fetches belong to, so that it can shuffle each one differently.
  virtual void set_epoch(int64_t /*epoch*/) {}
};

/// The data of an RL trainer, which also judges what the model makes of it.
class PromptDataset : public Dataset {
 public:
  /// Each completion's reward from each function, or NaN where one does not apply. `rows` are of the last
  /// fetch.
  virtual std::vector<std::vector<float>> rewards(const std::vector<int64_t>& rows,
                                                  const std::vector<Tokens>& completions) = 0;

  /// Tells, for logs, the advantages of the completions last given to `rewards`: NaN for those left out.
  virtual void advantages(const std::vector<float>& /*values*/) {}
};

}  // namespace burnish
