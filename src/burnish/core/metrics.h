#pragma once

#include <cmath>
#include <map>
#include <string>

#include "burnish/core/archive.h"

namespace burnish {

using Metrics = std::map<std::string, double>;

/// Reads a tensor of one element. It waits for the device.
inline double number(const Tensor& scalar) {
  return scalar.item<double>();
}

/// NaN if there are no values.
inline double mean_of(const Tensor& values) {
  return number(values.to(at::kFloat).mean());
}

/// The mean of each metric over the times that it was added. A NaN stands for no value, and is left out.
class MetricMeans {
 public:
  void add(const Metrics& metrics, double weight = 1) {
    for (const auto& [name, value] : metrics) add(name, value, weight);
  }

  void add(const std::string& name, double value, double weight) {
    if (std::isnan(value) || weight == 0) return;
    totals_[name] += weight * value;
    weights_[name] += weight;
  }

  Metrics means() const {
    Metrics means;
    for (const auto& [name, total] : totals_) means[name] = total / weights_.at(name);
    return means;
  }

  void serialize(const Archive& archive) {
    archive.value("totals", totals_);
    archive.value("weights", weights_);
  }

 private:
  Metrics totals_;
  Metrics weights_;
};

}  // namespace burnish
