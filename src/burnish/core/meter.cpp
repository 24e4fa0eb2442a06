#include "burnish/core/meter.h"

#include <exception>
#include <utility>

#include "burnish/core/device.h"
#include "burnish/core/memory.h"
#include "burnish/core/numbers.h"
#include "burnish/core/options.h"

namespace burnish {
namespace {

// About 100 MB of trace, which viewers still open.
constexpr size_t most_traced_spans = 1'000'000;

}  // namespace

Meter::Span::Span(Meter* meter, std::string_view name, bool is_phase, Subject subject)
    : meter_(meter),
      name_(name),
      is_phase_(is_phase),
      subject_(subject),
      start_(meter ? meter->seconds() : 0) {}

Meter::Span::~Span() {
  if (meter_ == nullptr) return;
  try {
    meter_->finish(name_, is_phase_, subject_, start_);
  } catch (const std::exception&) {
    // A device that has failed says so again at its next use, where throwing is allowed.
  }
}

Meter::Span Meter::phase(std::string_view name) {
  return {this, name, /*is_phase=*/true};
}

Meter::Span Meter::detail(std::string_view name, Subject subject) {
  return {tracing_ ? this : nullptr, name, /*is_phase=*/false, subject};
}

void Meter::transfer(std::string_view name, Subject subject, double start) {
  if (tracing_ && trace_.size() < most_traced_spans)
    trace_.push_back({name, start, seconds(), subject, true});
}

void Meter::note(const Metrics& values) {
  for (const auto& [name, value] : values) phases_[name] = value;
}

double Meter::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - origin_).count();
}

void Meter::finish(std::string_view name, bool is_phase, Subject subject, double start) {
  if (tracing_ && trace_.size() < most_traced_spans) {
    synchronize_compute(device_);
    trace_.push_back({name, start, seconds(), subject});
  }
  if (!is_phase) return;
  phases_[fmt::format("time/{}", name)] += seconds() - start;
  double& held = phases_[fmt::format("memory/{}", name)];
  held = std::max(held, gibibytes(memory_held(device_)));
}

Metrics Meter::take_phases() {
  return std::exchange(phases_, {});
}

Json Meter::trace(int64_t rank) const {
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
