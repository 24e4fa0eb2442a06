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

  Tensor& input() override { return mixer->input(); }

  std::vector<Tensor*> activations() override {
    std::vector<Tensor*> all = mixer->activations();
    for (Tensor* tensor : feed_forward->activations()) all.push_back(tensor);
    return all;
  }
};

class Layer final : public Block {
 public:
  Layer(const LayerSpec& spec, BlockBuilder& builder) : late_rows_(builder.late_rows()) {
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
    const auto& record = static_cast<LayerRecord&>(saved);
    const Hidden output =
        feed_forward_->forward(context, mixer_->forward(context, input, *record.mixer), *record.feed_forward);
    return {late_rows_.forward(context.batch, output.residual),
            late_rows_.forward(context.batch, output.delta)};
  }

  void recompute(const BlockContext& context, const Hidden& input, Record& saved) const override {
    const auto& record = static_cast<LayerRecord&>(saved);
    feed_forward_->recompute(context, mixer_->forward(context, input, *record.mixer), *record.feed_forward);
  }

  Tensor input_gradient(const BlockContext& context, const Tensor& gradient, Record& saved) const override {
    const auto& record = static_cast<LayerRecord&>(saved);
    return mixer_->input_gradient(
        context,
        feed_forward_->input_gradient(context, late_rows_.backward(context.batch, gradient),
                                      *record.feed_forward),
        *record.mixer);
  }

  void weight_gradient(const BlockContext& context, const Record& saved) const override {
    const auto& record = static_cast<const LayerRecord&>(saved);
    feed_forward_->weight_gradient(context, *record.feed_forward);
    mixer_->weight_gradient(context, *record.mixer);
  }

 private:
  RowSelection late_rows_;
  std::unique_ptr<Block> mixer_;
  std::unique_ptr<Block> feed_forward_;
};

}  // namespace

std::unique_ptr<Block> make_block(const LayerSpec& spec, BlockBuilder& builder) {
  return std::make_unique<Layer>(spec, builder);
}

}  // namespace burnish
