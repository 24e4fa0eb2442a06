#include "burnish/core/meter.h"

#include <exception>
#include <utility>

#include "burnish/core/device.h"
#include "burnish/core/file.h"
#include "burnish/core/memory.h"
#include "burnish/core/numbers.h"
#include "burnish/core/options.h"

namespace burnish {
namespace {

// About 100 MB of trace, which viewers still open.
constexpr size_t most_traced_spans = 1'000'000;

}  // namespace

Meter::Span::Span(Meter* meter, std::string_view name, bool is_phase)
    : meter_(meter), name_(name), is_phase_(is_phase), start_(meter ? meter->seconds() : 0) {}

Meter::Span::~Span() {
  if (meter_ == nullptr) return;
  try {
    meter_->finish(name_, is_phase_, start_);
  } catch (const std::exception&) {
    // A device that has failed says so again at its next use, where throwing is allowed.
  }
}

Meter::Span Meter::phase(std::string_view name) {
  return {this, name, /*is_phase=*/true};
}

Meter::Span Meter::detail(std::string_view name) {
  return {tracing_ ? this : nullptr, name, /*is_phase=*/false};
}

double Meter::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - origin_).count();
}

void Meter::finish(std::string_view name, bool is_phase, double start) {
  if (tracing_ && trace_.size() < most_traced_spans) {
    synchronize(device_);
    trace_.push_back({name, start, seconds()});
  }
  if (!is_phase) return;
  phases_[fmt::format("time/{}", name)] += seconds() - start;
  double& held = phases_[fmt::format("memory/{}", name)];
  held = std::max(held, gibibytes(memory_held(device_)));
}

Metrics Meter::take_phases() {
  return std::exchange(phases_, {});
}

void Meter::write_trace(const std::filesystem::path& file) const {
  Json events = Json::array();
  for (const Traced& span : trace_) {
    events.push_back({{"name", span.name},
                      {"ph", "X"},
                      {"pid", 0},
                      {"tid", 0},
                      {"ts", span.start * 1e6},
                      {"dur", (span.end - span.start) * 1e6}});
  }
  replace_file(file, [&](std::ostream& stream) { stream << Json{{"traceEvents", events}}; });
}

}  // namespace burnish
