#include "burnish/program/limits.h"

namespace burnish {
namespace {

constexpr int64_t float_bytes = sizeof(float);

int64_t compute_bytes(const Model& model) {
  return static_cast<int64_t>(c10::elementSize(model.weights().dtype()));
}

}  // namespace

bool Limits::shrink() {
  if (micro_batch_tokens == 1 && head_chunk_tokens == 1 && live_sequences <= 1) return false;
  for (int64_t* limit : {&micro_batch_tokens, &head_chunk_tokens, &live_sequences})
    *limit = std::max<int64_t>(*limit / 2, 1);
  // Faster than the tokens, so that a long sequence, which cannot be cut, comes to be recomputed.
  activation_bytes /= 8;
  tape_bytes = 0;
  return true;
}

int64_t Limits::recomputed_layers(const Model& model, int64_t tokens) const {
  const int64_t layers = model.config().layers;
  if (recompute_all) return *recompute_all ? layers : 0;
  return layers - whole_records(model, tokens, activation_bytes);
}

int64_t whole_records(const Model& model, int64_t tokens, int64_t bytes) {
  const int64_t layers = model.config().layers;
  const int64_t input_bytes = model.config().hidden * float_bytes;
  const int64_t spare = bytes / std::max<int64_t>(tokens, 1) - layers * input_bytes;
  return std::clamp<int64_t>(spare / (record_bytes(model) - input_bytes), 0, layers);
}

int64_t record_bytes(const Model& model) {
  const ModelConfig& config = model.config();
  const ops::Heads& heads = config.heads;
  const int64_t unnormed = config.query_key_norm ? heads.query_width() + heads.key_width() : 0;
  return (2 * config.hidden + heads.queries) * float_bytes +
         (unnormed + heads.qkv_width() + heads.query_width() + config.mlp_input_width()) *
             compute_bytes(model);
}

int64_t cache_bytes(const Model& model) {
  const Stages& stages = model.options().partition.stages;
  std::vector<int64_t> layers(stages.ranks);
  for (int64_t stage = 0; stage < stages.count(); ++stage)
    layers[stages.rank_of(stage)] += model.stages()[stage].size();
  // The embedding and the heads are no layers.
  --layers.front();
  --layers[stages.rank_of(stages.count() - 1)];
  return 2 * *std::max_element(layers.begin(), layers.end()) * model.config().heads.key_width() *
         compute_bytes(model);
}

}  // namespace burnish
