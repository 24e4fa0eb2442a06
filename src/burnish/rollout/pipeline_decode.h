#pragma once

#include "burnish/rollout/decode_step.h"

namespace burnish {

// Generation through a pipeline. All its stages schedule the same sequences, and the last one samples.

/// Runs `work`, which must have no transfers. If it throws on one stage, this throws on all.
void run_on_all_stages(const Mesh& mesh, const std::function<void()>& work);

/// Runs `work`, which fills `sampled` on the stage that has the head, and returns those samples on all
/// stages. If it throws on one stage, this throws on all.
ops::SamplerOutput sample_on_last_stage(const Model& model, const Mesh& mesh,
                                        const ops::SamplerOutput& sampled, const std::function<void()>& work);

/// The same as `DecodeStep::run`. The rows are split into a micro-batch for each rank, so that none is idle.
/// A stage gets the picks of its own layers.
Decoded pipeline_decode(const DecodeContext& context, const Mesh& mesh, std::span<const DecodeRow> running,
                        int64_t table_width, int64_t steps);

}  // namespace burnish
