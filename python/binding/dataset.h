#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "burnish/train/dataset.h"
#include "environment.h"

namespace burnish {

/// Calls a method of a Python object, holding the GIL only for that call.
template <typename Result, typename... Arguments>
Result call_python(pybind11::handle object, const char* method, const Arguments&... arguments) {
  const pybind11::gil_scoped_acquire with_gil;
  return object.attr(method)(arguments...).template cast<Result>();
}

/// Wraps an object with the `Dataset` protocol of _engine.pyi.
class PythonDataset final : public Dataset {
 public:
  explicit PythonDataset(pybind11::handle object) : object_(object) {}

  std::optional<int64_t> size() const override {
    return call_python<std::optional<int64_t>>(object_, "size");
  }
  void set_epoch(int64_t epoch) override { call_python<void>(object_, "set_epoch", epoch); }

  std::vector<Example> fetch(const std::vector<int64_t>& rows) override {
    const pybind11::gil_scoped_acquire with_gil;
    std::vector<Example> examples;
    for (const pybind11::handle row : object_.attr("fetch")(rows)) {
      Example& example = examples.emplace_back(Example{.margin = row.attr("margin").cast<float>()});
      example.teacher = pybind11::getattr(row, "teacher", pybind11::int_(0)).cast<int64_t>();
      for (const pybind11::handle sequence : row.attr("sequences"))
        example.sequences.push_back(to_sequence(sequence));
    }
    return examples;
  }

  /// The output at a position predicts the next token.
  static Sequence to_sequence(pybind11::handle given) {
    Sequence sequence{.tokens = given.attr("input_ids").cast<Tokens>(),
                      .images = given.attr("images").cast<int64_t>()};
    const auto loss_mask = given.attr("loss_mask").cast<std::optional<std::vector<bool>>>();
    for (size_t token = 1; loss_mask && token < sequence.tokens.size(); ++token) {
      if (loss_mask->at(token)) sequence.outputs.push_back(static_cast<int32_t>(token - 1));
    }
    return sequence;
  }

 private:
  pybind11::handle object_;
};

/// Wraps an object with the `RewardFunctions` protocol of _engine.pyi.
class PythonRewards final : public RewardFunctions {
 public:
  explicit PythonRewards(pybind11::handle object) : object_(object) {}

  std::vector<std::vector<float>> rewards(const std::vector<int64_t>& rows,
                                          const std::vector<Tokens>& completions) override {
    return call_python<std::vector<std::vector<float>>>(object_, "rewards", rows, completions);
  }

  void log_advantages(const std::vector<float>& advantages) override {
    call_python<void>(object_, "log_advantages", advantages);
  }

 private:
  pybind11::handle object_;
};

/// A dataset and its reward functions, which may be None, with their environment.
struct PythonTask {
  PythonTask(pybind11::handle dataset_object, pybind11::handle rewards_object, at::Device device)
      : dataset(dataset_object), rewards(rewards_object), has_rewards(!rewards_object.is_none()) {
    const pybind11::gil_scoped_acquire with_gil;
    const pybind11::object given = pybind11::getattr(rewards_object, "environment", pybind11::none());
    if (!given.is_none()) environment.emplace(given, device);
  }

  Task task() {
    return has_rewards ? Task(dataset, rewards, environment ? &*environment : nullptr) : Task(dataset);
  }

  std::optional<PythonEnvironment> environment;
  PythonDataset dataset;
  PythonRewards rewards;
  bool has_rewards;
};

}  // namespace burnish
