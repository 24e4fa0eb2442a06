#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "burnish/core/metrics.h"

namespace burnish {

/// Counts where a run's time, memory and arithmetic go.
class Meter {
 public:
  /// Times the scope that it lives in.
  class Span {
   public:
    Span(Meter* meter, std::string_view name, bool is_phase);
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;
    ~Span();

   private:
    Meter* meter_;
    std::string_view name_;
    bool is_phase_;
    double start_;
  };

  /// With `tracing`, it also keeps every span, and waits for the device after each so that they are exact.
  explicit Meter(c10::Device device, bool tracing = false) : device_(device), tracing_(tracing) {}

  /// A part of a step, such as generation. Phases do not nest, and names must outlive the meter.
  Span phase(std::string_view name);

  /// A part of a phase, which only a trace shows.
  Span detail(std::string_view name);

  /// Notes an event, whose number `take_phases` gives.
  void count(const std::string& event) { ++phases_[event]; }

  void count_flops(double flops) { flops_ += flops; }
  double flops() const { return flops_; }

  /// Since the meter was made.
  double seconds() const;

  /// `time/<phase>` in seconds and `memory/<phase>` in GiB, held at the phase's end, since the last call.
  Metrics take_phases();

  /// In the format that Chrome and Perfetto open.
  void write_trace(const std::filesystem::path& file) const;

 private:
  struct Traced {
    std::string_view name;
    double start;
    double end;
  };

  void finish(std::string_view name, bool is_phase, double start);

  c10::Device device_;
  bool tracing_;
  std::chrono::steady_clock::time_point origin_ = std::chrono::steady_clock::now();
  double flops_ = 0;
  Metrics phases_;
  std::vector<Traced> trace_;
};

}  // namespace burnish
