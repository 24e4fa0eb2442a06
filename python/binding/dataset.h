#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "burnish/train/dataset.h"

namespace burnish {

/// A Python object with the `Dataset` or `PromptDataset` protocol. Its methods take the GIL.
class PythonDataset final : public PromptDataset {
 public:
  explicit PythonDataset(pybind11::handle source) : source_(source) {}

  std::optional<int64_t> size() const override { return call<std::optional<int64_t>>("size"); }

  std::vector<Example> fetch(const std::vector<int64_t>& rows) override {
    std::vector<Example> examples;
    for (auto& [sequences, margin] :
         call<std::vector<std::pair<std::vector<Marked>, float>>>("fetch", rows)) {
      Example& example = examples.emplace_back(Example{.margin = margin});
      for (Marked& marked : sequences) example.sequences.push_back(to_sequence(std::move(marked)));
    }
    return examples;
  }

  void set_epoch(int64_t epoch) override { call<void>("set_epoch", epoch); }

  std::vector<std::vector<float>> rewards(const std::vector<int64_t>& rows,
                                          const std::vector<Tokens>& completions) override {
    return call<std::vector<std::vector<float>>>("rewards", rows, completions);
  }

  void advantages(const std::vector<float>& values) override { call<void>("advantages", values); }

 private:
  /// Tokens, and for each whether the model learns to predict it.
  using Marked = std::pair<Tokens, std::optional<std::vector<bool>>>;

  static Sequence to_sequence(Marked marked) {
    Sequence sequence{.tokens = std::move(marked.first)};
    for (size_t token = 1; marked.second && token < sequence.tokens.size(); ++token) {
      if (marked.second->at(token)) sequence.outputs.push_back(static_cast<int32_t>(token - 1));
    }
    return sequence;
  }

  template <typename Result, typename... Arguments>
  Result call(const char* method, const Arguments&... arguments) const {
    const pybind11::gil_scoped_acquire with_gil;
    return source_.attr(method)(arguments...).template cast<Result>();
  }

  pybind11::handle source_;
};

}  // namespace burnish
