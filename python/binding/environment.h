#pragma once

#include <pybind11/pybind11.h>

#include <unordered_set>

#include "burnish/rollout/environment.h"

namespace burnish {

/// Wraps an object with the `Environment` protocol of _engine.pyi.
class PythonEnvironment final : public Environment {
 public:
  /// The object must outlive this. `device` is the one that generates.
  PythonEnvironment(pybind11::handle object, at::Device device);

  std::vector<Tokens> reset(const std::vector<int64_t>& rows, Range own) override;
  void step(const Turn& turn, const std::shared_ptr<ObservationQueue>& replies) override;
  bool is_multi_turn() const override { return is_multi_turn_; }
  bool ends_turn(std::span<const Token> tokens) override;
  void run(const std::function<void()>& generation, ObservationQueue& replies) override;
  std::vector<Episode> rollouts(const std::vector<int64_t>& rows) override;

 private:
  pybind11::handle object_;
  at::Device device_;
  bool is_multi_turn_ = false;
  std::unordered_set<Token> stop_candidates_;
};

}  // namespace burnish
