#include "burnish/program/tape.h"

#include "burnish/ops/rows.h"
#include "burnish/program/limits.h"

namespace burnish {

bool Tape::reserve(const Model& model, int64_t rows, int64_t max_bytes) {
  // Prompts differ in length between rollouts, and growing the tape each time would fragment memory.
  const int64_t capacity = rows + rows / 16;
  const auto layers_that_fit = [&](int64_t row_count) {
    // The last layer computes only a batch's output rows, so its record differs between batches.
    return std::min(records_that_fit(model, row_count, max_bytes), model.layer_count() - 1);
  };
  const int64_t layers = layers_that_fit(capacity);
  if (layers == 0 && layers_ == 0 && capacity_ > 0) return true;
  if (layers == layers_ && rows <= capacity_ && layers_that_fit(capacity_) >= layers) return true;
  fields_ = {};
  layers_ = layers;
  capacity_ = capacity;
  return false;
}

void Tape::store(std::span<const std::unique_ptr<Record>> records, const Tensor& rows) {
  std::map<Key, std::pair<std::vector<int64_t>, std::vector<Tensor>>> grouped;
  for (int64_t layer = 0; layer < std::ssize(records); ++layer) {
    const std::vector<Tensor*> activations = records[layer]->activations();
    for (size_t index = 0; index < activations.size(); ++index) {
      const Tensor& activation = *activations[index];
      if (!activation.defined()) continue;
      auto& [layers, tensors] = grouped[{index, activation.size(1), activation.scalar_type()}];
      layers.push_back(layer);
      tensors.push_back(activation.contiguous());
    }
  }
  for (const auto& [key, group] : grouped) {
    const auto& [layers, tensors] = group;
    if (!fields_.contains(key)) {
      Field field{layers,
                  tensors.front().new_empty({std::ssize(layers), capacity_, tensors.front().size(1)})};
      fields_.emplace(key, std::move(field));
    }
    ops::store_rows(fields_.at(key).values, rows, tensors);
  }
}

void Tape::restore(int64_t layer, const Tensor& rows, Record& record) const {
  const std::vector<Tensor*> activations = record.activations();
  for (const auto& [key, field] : fields_) {
    const auto found = std::find(field.layers.begin(), field.layers.end(), layer);
    if (found == field.layers.end()) continue;
    *activations[std::get<size_t>(key)] = field.values[found - field.layers.begin()].index_select(0, rows);
  }
}

}  // namespace burnish
