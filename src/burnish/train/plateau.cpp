#include "burnish/train/plateau.h"

#include <cmath>

namespace burnish {

void Plateau::visit(OptionVisitor& visit) {
  visit("mode", mode);
  visit("threshold_mode", threshold_mode);
  visit("threshold", threshold);
  visit("factor", factor);
  visit("min_lr", min_lr);
  visit("eps", eps);
  visit("patience", patience);
  visit("cooldown", cooldown);
}

void Plateau::check() const {
  require_one_of("The schedule's mode", mode, {"min", "max"});
  require_one_of("The schedule's threshold_mode", threshold_mode, {"rel", "abs"});
  require_fraction("The schedule's factor", factor);
}

void Plateau::observe(double metric) {
  const double margin = threshold_mode == "rel" ? state.best * threshold : threshold;
  const bool beats_best = mode == "min" ? metric < state.best - margin : metric > state.best + margin;
  ++state.waited;
  if (std::isfinite(metric) && (!state.has_best || beats_best)) {
    state.has_best = true;
    state.best = metric;
    state.waited = 0;
  }
  if (state.cooling > 0) {
    --state.cooling;
    state.waited = 0;
  }
  if (state.waited <= patience) return;
  const double rate = state.scale * learning_rate;
  const double lowered = std::max(rate * factor, min_lr);
  if (rate - lowered > eps) state.scale = lowered / learning_rate;
  state.cooling = cooldown;
  state.waited = 0;
}

void Plateau::carry(const Archive& archive) {
  archive.value("scale", state.scale);
  archive.value("has_best", state.has_best);
  archive.value("best", state.best);
  archive.value("waited", state.waited);
  archive.value("cooling", state.cooling);
}

}  // namespace burnish
