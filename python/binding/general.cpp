// The general path: a Python module as the engine's `Module`, and the engine's operators for it to call.

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <numeric>

#include "bindings.h"
#include "burnish/model/pretrained.h"
#include "burnish/ops/dropout.h"
#include "burnish/ops/matmul.h"
#include "burnish/ops/random_bits.h"
#include "burnish/program/packing.h"
#include "burnish/rollout/decode_step.h"
#include "burnish/train/optimizer.h"
#include "options.h"

namespace burnish {
namespace {

namespace py = pybind11;
using namespace py::literals;

using Optional = std::optional<Tensor>;
using Shape = std::array<int64_t, 3>;  ///< Query heads, key heads and their width.

Optional if_defined(const Tensor& tensor) {
  return tensor.defined() ? Optional(tensor) : std::nullopt;
}

ops::AttentionShape heads_of(const Shape& shape) {
  return {shape[0], shape[1], shape[2]};
}

std::vector<ops::AttentionShape> heads_of(const std::vector<Shape>& shapes) {
  std::vector<ops::AttentionShape> all(shapes.size());
  std::ranges::transform(shapes, all.begin(), [](const Shape& shape) { return heads_of(shape); });
  return all;
}

/// A batch for a module, with the operators that depend on its layout.
struct ModuleCall {
  ops::Backend backend;
  Batch batch;

  /// In generation it also stores the keys and values, in the cache of the module's `call`th attention.
  std::pair<Tensor, Tensor> attend(size_t call, const Tensor& qkv, const Shape& shape, int64_t window) const {
    const ops::AttentionShape heads = heads_of(shape);
    const LayerPaging paging = batch.paging ? batch.paging->of(call) : LayerPaging();
    const Tensor past = paging.past();
    if (batch.paging) {
      ops::rope_and_store(backend, paging.table ? qkv : qkv.index_select(0, batch.paging->rows), heads,
                          /*rotation=*/{}, paging.cache, paging.slots);
    }
    const ops::AttentionOutput attended =
        paging.table ? ops::paged_attention(backend, qkv, heads, paging.cache, *paging.table, window)
                     : ops::attention(backend, qkv, heads, batch.layout, window, past);
    return {attended.output, attended.log_sum_exp};
  }

  Tensor attend_backward(const Tensor& gradient, const Tensor& qkv, const Tensor& output,
                         const Tensor& log_sum_exp, const Shape& shape, int64_t window) const {
    return ops::attention_backward(backend, gradient, qkv, {output, log_sum_exp}, heads_of(shape),
                                   batch.layout, window);
  }

  Tensor linear(const Tensor& input, const Tensor& weight, const Optional& bias) const {
    Tensor output = input.new_empty({input.size(0), weight.size(0)});
    ops::linear(backend, input, weight, bias.value_or(Tensor()), output);
    return output;
  }

  void matmul(const Tensor& left, const Tensor& right, const Tensor& out, bool adds) const {
    ops::matmul(backend, left, right, out, adds ? ops::Write::add : ops::Write::replace);
  }

  Tensor dropout(const Tensor& input, const Tensor& keys, int64_t site, float probability) const {
    return ops::dropout(backend, input, keys, site, probability);
  }
};

/// Calls Python, and gives its out-of-memory errors the type that makes the engine retry.
template <typename Call>
auto with_memory_errors(Call call) {
  try {
    return call();
  } catch (const py::error_already_set& error) {
    const py::gil_scoped_acquire with_gil;
    const std::string message = py::str(error.value());
    // The allocators of the CPU and of MPS have no exception type of their own.
    const bool is_out =
        error.matches(PyExc_MemoryError) ||
        (error.matches(PyExc_RuntimeError) && is_out_of_memory(c10::Error(message, c10::Backtrace())));
    TORCH_CHECK_WITH(OutOfMemoryError, !is_out, message);
    throw;
  }
}

/// Wraps an object with the `ModuleRunner` protocol of _engine.pyi.
class PythonModule final : public Module {
 public:
  explicit PythonModule(const py::object& runner)
      : forward_(runner.attr("forward").cast<decltype(forward_)>()),
        clear_cache_(runner.attr("clear_cache").cast<decltype(clear_cache_)>()) {}

  ModuleOutput forward(const BlockContext& context, const std::vector<Tensor>& weights) override {
    ModuleCall call{context.backend, context.batch};
    call.batch.for_module.auxiliary_loss = nullptr;
    const auto [state, router_logits, own_loss, backward] =
        with_memory_errors([&] { return forward_(std::move(call), weights); });
    return {state, router_logits.value_or(Tensor()), own_loss.value_or(Tensor()),
            [backward = backward](const Tensor& gradient, const Tensor& loss,
                                  const std::vector<Tensor>& gradients) {
              std::vector<Optional> views(gradients.size());
              std::ranges::transform(gradients, views.begin(), if_defined);
              with_memory_errors([&] { backward(gradient, if_defined(loss), views); });
            }};
  }

  void clear_cache() override { clear_cache_(); }

 private:
  // pybind11's functions take the GIL when they are called, copied or destroyed.
  using Backward = std::function<void(const Tensor&, const Optional&, const std::vector<Optional>&)>;
  std::function<std::tuple<Tensor, Optional, Optional, Backward>(ModuleCall, const std::vector<Tensor>&)>
      forward_;
  std::function<void()> clear_cache_;
};

MeshModel load_module(const py::object& runner, const std::string& description, const std::string& options,
                      const NamedTensors& weights, const std::optional<Mesh>& given) {
  auto module = std::make_shared<PythonModule>(runner);
  const py::gil_scoped_release without_gil;
  const Json json = parse_object(description);
  ModuleSpec spec{.head_weight = json.at("head_weight"),
                  .head_bias = json.at("head_bias"),
                  .vocabulary = json.at("vocabulary"),
                  .input_vocabulary = json.at("input_vocabulary"),
                  .hidden = json.at("hidden"),
                  .max_positions = json.at("max_positions")};
  if (!json.at("pad_token").is_null()) spec.pad_token = json.at("pad_token").get<int64_t>();
  for (const Json& weight : json.at("weights"))
    spec.weights.push_back({weight.at("name"), weight.at("shape"), weight.at("trainable"),
                            weight.at("decays"), weight.at("is_table")});

  const Mesh mesh = given.value_or(Mesh());
  return {load_model(std::move(module), spec, model_options(options, mesh), weights), mesh};
}

void set_traits(const MeshModel& model, const std::string& description) {
  const Json json = parse_object(description);
  const int64_t flops = json.at("layer_flops");
  model.module()->traits = {
      .has_fused_head = json.at("has_fused_head"),
      .logit_scale = json.at("logit_scale"),
      .logit_cap = json.at("logit_cap"),
      .shares_prefixes = json.at("shares_prefixes"),
      .layers = json.at("layers"),
      .layer_sizes = {.input_bytes = json.at("layer_input_bytes"),
                      .record_bytes = json.at("layer_record_bytes"),
                      .cache_bytes = json.at("layer_cache_bytes"),
                      .base_flops = flops,
                      .forward_flops = flops,
                      .recompute_flops = flops,
                      .weight_gradient_flops = json.at("layer_trained_flops"),
                      .largest_matrix = json.at("largest_matrix")},
      .attention = heads_of(json.at("attention").get<std::vector<Shape>>()),
      .routing = {json.at("experts"), json.at("experts_per_token"), json.at("router_aux_loss_coef")}};
}

/// A batch of these sequences, with an output at every token.
ModuleCall probe_call(const std::string& device_name, bool use_fused_kernels,
                      const std::vector<Tokens>& texts) {
  std::vector<Sequence> sequences;
  for (const Tokens& text : texts) {
    Sequence& sequence =
        sequences.emplace_back(Sequence{.tokens = text, .outputs = std::vector<int32_t>(text.size())});
    std::iota(sequence.outputs.begin(), sequence.outputs.end(), 0);
  }
  const at::Device device(device_name);
  const ops::Backend backend = ops::choose_backend(device, use_fused_kernels);
  const Packed packed = pack(sequences);
  return {backend,
          {.tokens = to_tensor(packed.tokens, device),
           .positions = to_tensor(packed.positions, device),
           .layout = ops::make_layout(backend, packed.segments, device),
           .output_rows = to_tensor(packed.output_rows, device),
           .for_module = {host_sequences(sequences, packed)}}};
}

/// A prefill of all but the last token of each sequence, and a decode step for those, over a float32 cache.
std::pair<ModuleCall, ModuleCall> probe_decoding(const std::string& device_name, bool use_fused_kernels,
                                                 const std::vector<Tokens>& texts,
                                                 const std::vector<Shape>& attention) {
  std::vector<Tokens> prompts;
  std::vector<DecodeRow> rows;
  int64_t pages = 0;
  for (const Tokens& text : texts) {
    prompts.emplace_back(text.begin(), text.end() - 1);
    DecodeRow& row = rows.emplace_back(DecodeRow{.tokens = text, .prefill_length = std::ssize(text) - 1});
    std::vector<int64_t>& own = row.pages.emplace_back();
    while (std::ssize(own) * ops::page_tokens <= row.cache_index()) own.push_back(pages++);
  }
  const at::Device device(device_name);
  const auto column = [&](auto read) {
    std::vector<int64_t> values(rows.size());
    std::ranges::transform(rows, values.begin(), read);
    return to_tensor(values, device);
  };

  ModuleCall prefill = probe_call(device_name, use_fused_kernels, prompts);
  std::vector<int64_t> slots;
  for (const DecodeRow& row : rows) {
    for (int64_t position = 0; position < row.prefill_length; ++position)
      slots.push_back(row.pages.front().front() * ops::page_tokens + position);
  }
  const auto cache = make_caches(heads_of(attention), pages, at::device(device).dtype(at::kFloat));
  prefill.batch.paging = {cache, to_tensor(slots, device).unsqueeze(0), prefill.batch.output_rows};

  const Tensor table = page_table(rows, std::ssize(rows), pages, device);
  const Tensor positions = column([](const DecodeRow& row) { return row.position(); });
  const Paging paging{
      .cache = cache,
      .slots = cache_slots(table, column([](const DecodeRow& row) { return row.cache_index(); })),
      .table = ops::PageTable{table, positions, positions}};
  const Tensor tokens = column([](const DecodeRow& row) { return row.tokens.back(); });
  return {prefill, {prefill.backend, {.tokens = tokens, .positions = positions, .paging = paging}}};
}

Tensor keyed_uniform(const Tensor& keys, int64_t count) {
  return (ops::plain::random_rows(keys, count).to(at::kFloat) + 0.5) * 0x1p-32;
}

void bind_call(py::module_& module) {
  using Self = const ModuleCall&;
  py::class_<HostSequence>(module, "HostSequence")
      .def_readonly("tokens", &HostSequence::tokens)
      .def_readonly("outputs", &HostSequence::outputs)
      .def_readonly("rows", &HostSequence::rows)
      .def_readonly("images", &HostSequence::images)
      .def("__len__", [](const HostSequence& sequence) { return sequence.tokens.size(); });
  py::class_<ModuleCall>(module, "ModuleCall")
      .def_property_readonly("tokens", [](Self call) { return call.batch.tokens; })
      .def_property_readonly("positions", [](Self call) { return call.batch.positions; })
      .def_property_readonly("output_rows", [](Self call) { return if_defined(call.batch.output_rows); })
      .def_property_readonly("dropout_keys", [](Self call) { return if_defined(call.batch.dropout_keys); })
      .def_property_readonly("is_generating", [](Self call) { return call.batch.paging.has_value(); })
      .def_property_readonly("is_decoding",
                             [](Self call) { return call.batch.paging && call.batch.paging->table; })
      .def_property_readonly("sequences", [](Self call) { return call.batch.for_module.sequences; })
      .def_property_readonly("is_training", [](Self call) { return call.batch.for_module.is_training; })
      .def_property_readonly("has_backward", [](Self call) { return call.batch.for_module.has_backward; })
      .def_property_readonly("recomputed_layers",
                             [](Self call) { return call.batch.for_module.recomputed_layers; })
      .def_property_readonly("needs_router_logits",
                             [](Self call) { return call.batch.for_module.needs_router_logits; })
      .def_property_readonly("needs_own_loss", [](Self call) { return call.batch.for_module.needs_own_loss; })
      .def("attend", &ModuleCall::attend)
      .def("attend_backward", &ModuleCall::attend_backward)
      .def("linear", &ModuleCall::linear)
      .def("matmul", &ModuleCall::matmul)
      .def("dropout", &ModuleCall::dropout);
}

}  // namespace

void bind_general(py::module_& module, py::class_<MeshModel>& model) {
  bind_call(module);
  model
      .def_static("of_module", &load_module, "runner"_a, "spec"_a, "options"_a, "weights"_a,
                  "mesh"_a = py::none())
      .def("set_traits", &set_traits, "traits"_a);
  module.def("probe_call", &probe_call, "device"_a, "use_fused_kernels"_a, "sequences"_a);
  module.def("probe_decoding", &probe_decoding, "device"_a, "use_fused_kernels"_a, "sequences"_a,
             "attention"_a);
  module.def("keyed_uniform", &keyed_uniform, "keys"_a, "count"_a);
  module.def("computes_in_bfloat16", [](const std::string& options) {
    return empty_weights(parse_options<ModelOptions>(options)).dtype() == at::kBFloat16;
  });
}

}  // namespace burnish
