#include "burnish/model/layer.h"

#include "burnish/model/attention.h"
#include "burnish/model/delta_net.h"
#include "burnish/model/experts.h"
#include "burnish/model/mlp.h"

namespace burnish {
namespace {

struct LayerRecord final : Record {
  std::unique_ptr<Record> mixer;
  std::unique_ptr<Record> feed_forward;
  bool is_sliced = false;  ///< If so, `feed_forward` has only its input.

  Tensor& input() override { return mixer->input(); }

  std::vector<Tensor*> activations() override {
    std::vector<Tensor*> all = mixer->activations();
    for (Tensor* tensor : feed_forward->activations()) all.push_back(tensor);
    return all;
  }
};

class Layer final : public Block {
 public:
  Layer(const LayerSpec& spec, BlockBuilder& builder)
      : rows_(builder.rows()), late_rows_(builder.late_rows()) {
    const auto make = [&](const auto& part) { return make_block(part, builder); };
    mixer_ = std::visit(make, spec.mixer);
    feed_forward_ = std::visit(make, spec.feed_forward);
    sizes_ = mixer_->sizes();
    sizes_ += feed_forward_->sizes();
  }

  std::unique_ptr<Record> make_record() const override {
    auto record = std::make_unique<LayerRecord>();
    record->mixer = mixer_->make_record();
    record->feed_forward = feed_forward_->make_record();
    return record;
  }

  ops::LayerCache make_cache(const Weights& weights, int64_t pages) const override {
    return mixer_->make_cache(weights, pages);
  }

  RecurrentCache make_states(const Weights& weights, int64_t slots) const override {
    return mixer_->make_states(weights, slots);
  }

  Hidden forward(const BlockContext& context, const Hidden& input, Record& saved) const override {
    auto& record = static_cast<LayerRecord&>(saved);
    const Hidden mixed = mix(context, input, record);
    const Hidden output = record.is_sliced ? Hidden{forward_in_slices(context, mixed.residual)}
                                           : feed_forward_->forward(context, mixed, *record.feed_forward);
    return {late_rows_.forward(context.batch, output.residual),
            late_rows_.forward(context.batch, output.delta)};
  }

  void recompute(const BlockContext& context, const Hidden& input, Record& saved) const override {
    auto& record = static_cast<LayerRecord&>(saved);
    const Hidden mixed = mix(context, input, record);
    if (!record.is_sliced) feed_forward_->recompute(context, mixed, *record.feed_forward);
  }

  Tensor input_gradient(const BlockContext& context, const Tensor& gradient, Record& saved) const override {
    const auto& record = static_cast<LayerRecord&>(saved);
    Tensor mixed_gradient = late_rows_.backward(context.batch, gradient);
    mixed_gradient =
        record.is_sliced
            ? backward_in_slices(context, mixed_gradient, std::exchange(record.feed_forward->input(), {}))
            : feed_forward_->input_gradient(context, mixed_gradient, *record.feed_forward);
    return mixer_->input_gradient(context, mixed_gradient, *record.mixer);
  }

  void weight_gradient(const BlockContext& context, const Record& saved) const override {
    const auto& record = static_cast<const LayerRecord&>(saved);
    if (!record.is_sliced) feed_forward_->weight_gradient(context, *record.feed_forward);
    mixer_->weight_gradient(context, *record.mixer);
  }

 private:
  /// Runs the mixer, and decides whether the rest runs in slices. The balance loss needs all tokens at once.
  Hidden mix(const BlockContext& context, const Hidden& input, LayerRecord& record) const {
    Hidden mixed = mixer_->forward(context, input, *record.mixer);
    const int64_t limit = context.batch.feed_forward_tokens;
    record.is_sliced = limit > 0 && mixed.residual.size(0) > limit && context.batch.router_loss == nullptr;
    if (!record.is_sliced) return mixed;
    record.feed_forward->input() = mixed.residual + mixed.delta;
    return {record.feed_forward->input()};
  }

  /// Calls `visit(context, rows, record)` for each slice, with a batch of those rows alone and an empty
  /// record.
  template <typename Visit>
  void for_each_slice(const BlockContext& context, int64_t rows, Visit visit) const {
    const Batch& whole = context.batch;
    const Tensor keys = rows_.forward(whole, whole.dropout_keys);
    const int64_t size = divide_up(rows, divide_up(rows, whole.feed_forward_tokens));
    for (int64_t first = 0; first < rows; first += size) {
      const Range slice{first, std::min(first + size, rows)};
      const Batch batch{.dropout_keys = slice.of(keys), .expert_picks = slice.of(whole.expert_picks)};
      visit(BlockContext{context.weights, context.backend, batch}, slice, *feed_forward_->make_record());
    }
  }

  Tensor forward_in_slices(const BlockContext& context, const Tensor& input) const {
    Tensor output = at::empty_like(input);
    for_each_slice(context, input.size(0), [&](const BlockContext& part, Range rows, Record& record) {
      const Hidden result = feed_forward_->forward(part, {rows.of(input)}, record);
      rows.of(output).copy_(result.residual).add_(result.delta);
    });
    return output;
  }

  /// Also adds the weights' gradients. The input's gradient overwrites the input.
  Tensor backward_in_slices(const BlockContext& context, const Tensor& gradient, Tensor input) const {
    for_each_slice(context, input.size(0), [&](const BlockContext& part, Range rows, Record& record) {
      feed_forward_->recompute(part, {rows.of(input)}, record);
      const Tensor result = feed_forward_->input_gradient(part, rows.of(gradient), record);
      feed_forward_->weight_gradient(part, record);
      rows.of(input).copy_(result);
    });
    return input;
  }

  RowSelection rows_;
  RowSelection late_rows_;
  std::unique_ptr<Block> mixer_;
  std::unique_ptr<Block> feed_forward_;
};

}  // namespace

std::unique_ptr<Block> make_block(const LayerSpec& spec, BlockBuilder& builder) {
  return std::make_unique<Layer>(spec, builder);
}

}  // namespace burnish
