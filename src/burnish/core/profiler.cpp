#include "burnish/core/profiler.h"

#include <exception>
#include <utility>

#include "burnish/core/device.h"
#include "burnish/core/memory.h"
#include "burnish/core/numbers.h"
#include "burnish/core/options.h"

namespace burnish {
namespace {

// About 100 MB of trace, which viewers still open.
constexpr size_t max_traced_spans = 1'000'000;

}  // namespace

Profiler::Span::Span(Profiler* profiler, std::string_view name, bool is_phase, Subject subject)
    : profiler_(profiler),
      name_(name),
      is_phase_(is_phase),
      subject_(subject),
      start_(profiler ? profiler->seconds() : 0) {}

Profiler::Span::~Span() {
  if (profiler_ == nullptr) return;
  try {
    profiler_->finish(name_, is_phase_, subject_, start_);
  } catch (const std::exception&) {
    // A destructor must not throw. The device reports the error again at its next use.
  }
}

Profiler::Span Profiler::phase(std::string_view name) {
  return {this, name, /*is_phase=*/true};
}

Profiler::Span Profiler::detail(std::string_view name, Subject subject) {
  return {tracing_ ? this : nullptr, name, /*is_phase=*/false, subject};
}

void Profiler::transfer(std::string_view name, Subject subject, double start) {
  if (tracing_ && trace_.size() < max_traced_spans) trace_.push_back({name, start, seconds(), subject, true});
}

void Profiler::note(const Metrics& values) {
  for (const auto& [name, value] : values) phases_[name] = value;
}

double Profiler::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - origin_).count();
}

void Profiler::finish(std::string_view name, bool is_phase, Subject subject, double start) {
  if (tracing_ && trace_.size() < max_traced_spans) {
    synchronize_compute(device_);
    trace_.push_back({name, start, seconds(), subject});
  }
  if (!is_phase) return;
  phases_[fmt::format("time/{}", name)] += seconds() - start;
  double& stored_as = phases_[fmt::format("memory/{}", name)];
  stored_as = std::max(stored_as, gibibytes(memory_held(device_)));
}

Metrics Profiler::take_phases() {
  return std::exchange(phases_, {});
}

Json Profiler::trace(int64_t rank) const {
  Json events = Json::array();
  for (const Traced& span : trace_) {
    Json event{{"name", span.name}, {"ph", "X"}, {"pid", rank}, {"tid", 0}, {"ts", span.start * 1e6}};
    if (span.subject.micro_batch >= 0) event["args"]["micro_batch"] = span.subject.micro_batch;
    if (span.subject.block >= 0) event["args"]["block"] = span.subject.block;
    if (span.is_transfer) {
      // These overlap without nesting, which a viewer allows only of events with a beginning and an end.
      event.update({{"ph", "b"}, {"cat", "transfer"}, {"id2", {{"local", std::to_string(events.size())}}}});
      events.push_back(event);
      event.update({{"ph", "e"}, {"ts", span.end * 1e6}});
    } else {
      event["dur"] = (span.end - span.start) * 1e6;
    }
    events.push_back(std::move(event));
  }
  return events;
}

}  // namespace burnish
