#include "burnish/program/tape.h"

#include "burnish/ops/rows.h"
#include "burnish/program/limits.h"

namespace burnish {

void Tape::reserve(const Model& model, int64_t rows, int64_t most_bytes) {
  // Prompts differ in length from one rollout to the next, and growing each time would scatter the memory.
  const int64_t capacity = rows + rows / 16;
  const auto affordable = [&](int64_t room) {
    // The last layer keeps only the rows that a batch wants, so its record differs between batches.
    return std::min(whole_records(model, room, most_bytes), model.config().layers - 1);
  };
  const int64_t layers = affordable(capacity);
  if (layers == layers_ && rows <= capacity_ && affordable(capacity_) >= layers) return;
  fields_ = {};
  layers_ = layers;
  capacity_ = capacity;
}

void Tape::store(std::span<const Record> records, const Tensor& rows) {
  for (size_t index = 0; index < fields_.size(); ++index) {
    const auto field = activation_fields[index];
    const Tensor& first = records.front().*field;
    if (!first.defined()) continue;
    std::vector<Tensor> sources;
    for (const Record& record : records.first(field == &Record::input ? std::ssize(records) : layers_)) {
      sources.push_back((record.*field).contiguous());
    }
    if (!fields_[index].defined())
      fields_[index] = first.new_empty({std::ssize(sources), capacity_, first.size(1)});
    ops::store_rows(fields_[index], rows, sources);
  }
}

Record Tape::restore(int64_t layer, const Tensor& rows) const {
  Record record;
  for (size_t index = 0; index < fields_.size(); ++index) {
    const Tensor& field = fields_[index];
    if (field.defined() && layer < field.size(0))
      record.*activation_fields[index] = field[layer].index_select(0, rows);
  }
  return record;
}

}  // namespace burnish
