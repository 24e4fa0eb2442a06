#include "burnish/program/tape.h"

#include "burnish/ops/rows.h"
#include "burnish/program/limits.h"

namespace burnish {

void Tape::reserve(const Model& model, int64_t rows, int64_t most_bytes) {
  // Prompts differ in length from one rollout to the next, and growing each time would scatter the memory.
  const int64_t capacity = rows + rows / 16;
  // The last layer keeps only the rows that a batch wants, so its record differs between batches.
  const int64_t layers =
      std::clamp<int64_t>(most_bytes / (capacity * record_bytes(model)) - 1, 0, model.config().layers - 1);
  const bool fits = (layers + 1) * capacity_ * record_bytes(model) <= most_bytes;
  if (layers == layers_ && rows <= capacity_ && fits) return;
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
    for (const Record& record : records.first(field == &Record::input ? layers_ + 1 : layers_)) {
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
