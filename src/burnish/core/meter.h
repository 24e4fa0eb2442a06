#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <string>
#include <string_view>
#include <vector>

#include "burnish/core/metrics.h"

namespace burnish {

/// Counts where a run's time, memory and arithmetic go.
class Meter {
 public:
  /// What a span of a trace works on, where that is 0 or more.
  struct Subject {
    int64_t micro_batch;
    int64_t block;
  };

  /// Times the scope that it lives in.
  class Span {
   public:
    Span(Meter* meter, std::string_view name, bool is_phase, Subject subject = {-1, -1});
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;
    ~Span();

   private:
    Meter* meter_;
    std::string_view name_;
    bool is_phase_;
    Subject subject_;
    double start_;
  };

  /// With `tracing`, it also keeps every span, and waits for the device after each so that they are exact.
  explicit Meter(c10::Device device, bool tracing = false) : device_(device), tracing_(tracing) {}

  /// A part of a step, such as generation. Phases do not nest, and names must outlive the meter.
  Span phase(std::string_view name);

  /// A part of a phase, which only a trace shows.
  Span detail(std::string_view name, Subject subject = {-1, -1});

  /// Traces a transfer, which began at `start` and ran beside other spans until now.
  void transfer(std::string_view name, Subject subject, double start);

  /// Notes an event, whose number `take_phases` gives.
  void count(const std::string& event) { ++phases_[event]; }

  /// Notes values, whose last `take_phases` gives.
  void note(const Metrics& values);

  void count_flops(double flops) { flops_ += flops; }
  double flops() const { return flops_; }

  /// Since the meter was made, or restarted.
  double seconds() const;
  void restart() { origin_ = std::chrono::steady_clock::now(); }

  /// `time/<phase>` in seconds and `memory/<phase>` in GiB, held at the phase's end, since the last call.
  Metrics take_phases();

  /// The `traceEvents` of the format that Chrome and Perfetto open, as those of one rank.
  Json trace(int64_t rank) const;

 private:
  struct Traced {
    std::string_view name;
    double start;
    double end;
    Subject subject;
    bool is_transfer = false;
  };

  void finish(std::string_view name, bool is_phase, Subject subject, double start);

  c10::Device device_;
  bool tracing_;
  std::chrono::steady_clock::time_point origin_ = std::chrono::steady_clock::now();
  double flops_ = 0;
  Metrics phases_;
  std::vector<Traced> trace_;
};

}  // namespace burnish
