#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <string>
#include <string_view>
#include <vector>

#include "burnish/core/metrics.h"

namespace burnish {

/// Measures a run's time, memory and FLOPs.
class Profiler {
 public:
  /// What a span works on. A negative value means that it does not apply.
  struct Subject {
    int64_t micro_batch;
    int64_t block;
  };

  /// Times the scope that it lives in.
  class Span {
   public:
    Span(Profiler* profiler, std::string_view name, bool is_phase, Subject subject = {-1, -1});
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;
    ~Span();

   private:
    Profiler* profiler_;
    std::string_view name_;
    bool is_phase_;
    Subject subject_;
    double start_;
  };

  /// With `tracing`, it also keeps every span, and waits for the device after each so that they are exact.
  explicit Profiler(c10::Device device, bool tracing = false) : device_(device), tracing_(tracing) {}

  /// Times a phase of a step, such as generation. Phases do not nest, and names must outlive the profiler.
  Span phase(std::string_view name);

  /// Times a part of a phase. Only a trace shows it.
  Span detail(std::string_view name, Subject subject = {-1, -1});

  /// Traces a transfer, which began at `start` and ran beside other spans until now.
  void transfer(std::string_view name, Subject subject, double start);

  /// Counts an event. `take_phases` reports the count.
  void count(const std::string& event) { ++phases_[event]; }

  /// Records metrics. `take_phases` reports their latest values.
  void note(const Metrics& values);

  void count_flops(double flops) { flops_ += flops; }
  double flops() const { return flops_; }

  /// The time since construction or `restart`.
  double seconds() const;
  void restart() { origin_ = std::chrono::steady_clock::now(); }

  /// `time/<phase>` in seconds and `memory/<phase>` in GiB, held at the phase's end, since the last call.
  Metrics take_phases();

  /// This rank's `traceEvents`, in the format that Chrome and Perfetto open.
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
