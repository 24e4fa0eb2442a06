#include "burnish/model/module.h"

#include <ATen/core/grad_mode.h>
#include <c10/util/accumulate.h>

namespace burnish {
namespace {

struct ModuleRecord final : Record {
  Tensor no_input;
  decltype(ModuleOutput::backward) backward;
  Tensor auxiliary_loss;

  Tensor& input() override { return no_input; }
};

Parameter parameter_of(const ModuleSpec::Weight& weight, bool is_trainable) {
  const int64_t size = c10::multiply_integers(weight.shape);
  // `Weights` decays matrices and no vectors.
  const int64_t rows = weight.decays && !weight.shape.empty() ? weight.shape.front() : size;
  const bool is_experts = weight.shape.size() == 3 && weight.name.find(".experts.") != std::string::npos;
  const Role in_layers = is_experts ? Role::experts : Role::matrix;
  return {.name = weight.name,
          .role = weight.is_table ? Role::embedding : in_layers,
          .rows = rows,
          .columns = weight.decays ? size / rows : 0,
          .trainable = is_trainable && weight.trainable,
          .module_shape = weight.shape};
}

class ModuleBlock final : public Block {
 public:
  ModuleBlock(std::shared_ptr<Module> module, const ModuleSpec& spec, bool is_trainable, Weights& weights)
      : module_(std::move(module)) {
    for (const ModuleSpec::Weight& weight : spec.weights) {
      handles_.push_back(weights.add(/*block=*/0, {parameter_of(weight, is_trainable)}));
      shapes_.push_back(weight.shape);
    }
  }

  BlockSizes sizes() const override { return module_->traits.layer_sizes.repeated(module_->traits.layers); }

  std::unique_ptr<Record> make_record() const override { return std::make_unique<ModuleRecord>(); }

  Hidden forward(const BlockContext& context, const Hidden& /*input*/, Record& saved) const override {
    auto& record = static_cast<ModuleRecord&>(saved);
    const ModuleOutput output =
        module_->forward(context, views([&](Handle handle) { return context.weights.compute(handle); }));
    record.backward = output.backward;
    if (const auto& auxiliary_loss = context.batch.for_module.auxiliary_loss) {
      const at::AutoGradMode with_gradients(true);
      record.auxiliary_loss =
          auxiliary_loss(output.router_logits, output.own_loss) * context.weights.loss_scale;
    }
    return {.delta = output.state.detach().contiguous()};
  }

  /// Autograd computes all the gradients at once, and frees the graph as it goes.
  Tensor input_gradient(const BlockContext& context, const Tensor& gradient, Record& saved) const override {
    const auto& record = static_cast<ModuleRecord&>(saved);
    record.backward(gradient, record.auxiliary_loss,
                    views([&](Handle handle) { return context.weights.gradient(handle); }));
    return {};
  }

  void weight_gradient(const BlockContext& /*context*/, const Record& /*record*/) const override {}

 private:
  template <typename Fetch>
  std::vector<Tensor> views(Fetch fetch) const {
    std::vector<Tensor> all;
    for (size_t index = 0; index < handles_.size(); ++index) {
      const Tensor flat = fetch(handles_[index]);
      all.push_back(flat.defined() ? flat.view(shapes_[index]) : flat);
    }
    return all;
  }

  std::shared_ptr<Module> module_;
  std::vector<Handle> handles_;
  std::vector<std::vector<int64_t>> shapes_;
};

}  // namespace

std::vector<ops::LayerCache> make_caches(const std::vector<ops::AttentionShape>& attention, int64_t pages,
                                         const at::TensorOptions& options) {
  std::vector<ops::LayerCache> caches;
  caches.reserve(attention.size());
  for (const ops::AttentionShape heads : attention) caches.push_back(ops::empty_cache(heads, pages, options));
  return caches;
}

std::unique_ptr<Block> make_block(std::shared_ptr<Module> module, const ModuleSpec& spec, bool is_trainable,
                                  Weights& weights) {
  return std::make_unique<ModuleBlock>(std::move(module), spec, is_trainable, weights);
}

}  // namespace burnish
