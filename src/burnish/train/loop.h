#pragma once

#include "burnish/train/algorithm.h"

namespace burnish {

/// Runs an algorithm's steps over a dataset, and tells the observer when to log, evaluate and save, as
/// transformers' Trainer would. Returns the run's summary.
Metrics run_loop(Algorithm& algorithm, Dataset& dataset, const Limits& limits, const Observer& observer);

}  // namespace burnish
