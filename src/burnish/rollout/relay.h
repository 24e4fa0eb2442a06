#pragma once

#include "burnish/rollout/decode_step.h"

// Generation through a pipeline, whose stages all follow the same sequences.

namespace burnish {

/// Does `work`, which has no transfers. If it throws on one stage, this throws on all, so none waits for it.
void on_every_stage(const Mesh& mesh, const std::function<void()>& work);

/// Does `work`, which samples [steps, rows] on the rank that has the head, and gives all stages the result.
/// If it throws on one of them, this throws on all.
ops::Sampled from_last_stage(const Decoding& decoding, const Mesh& mesh, int64_t steps, int64_t rows,
                             const std::function<ops::Sampled()>& work);

/// As `DecodeStep::run`, with the rows in as many groups as there are ranks, so that each has one to work on.
ops::Sampled decode_in_relay(const Decoding& decoding, const Mesh& mesh, std::span<const DecodeRow> live,
                             int64_t table_width, int64_t steps);

}  // namespace burnish
