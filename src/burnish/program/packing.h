#pragma once

#include <optional>
#include <span>
#include <vector>

#include "burnish/core/random.h"
#include "burnish/core/range.h"
#include "burnish/model/model.h"
#include "burnish/program/sequence.h"

namespace burnish {

/// Sequences laid end to end on the host, with each prefix that several share held once: a group's prompt, a
/// pair's, or a system prompt. The outputs keep the sequences' order.
struct Packed {
  std::vector<int64_t> tokens;
  std::vector<int64_t> positions;
  std::vector<ops::Segment> segments;
  std::vector<std::vector<int32_t>> rows;  ///< For each sequence, the row of each of its inputs.
  std::vector<int64_t> output_rows;
  std::vector<int64_t> targets;  ///< The token after each output, or 0 at a sequence's end.
};

Packed pack(std::span<const Sequence> sequences);

/// Checks that the model can read the tokens, and sends them to its device. With a `dropout` key, each
/// token's mask follows from that and the tokens up to it, so it does not depend on the packing.
Batch make_batch(const Model& model, const Packed& packed, std::optional<RandomKey> dropout = {});

}  // namespace burnish
