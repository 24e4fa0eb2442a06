#include "burnish/model/stored_quantization.h"

#include <c10/util/accumulate.h>

#include "burnish/core/json.h"
#include "burnish/core/numbers.h"
#include "burnish/core/options.h"

namespace burnish {
namespace {

using ops::QuantType;

constexpr const char* fp8_scales = "_scale_inv";

const char* name_of(QuantType type) {
  return type == QuantType::nf4 ? "nf4" : "fp4";
}

std::string state_suffix(QuantType type) {
  return fmt::format(".quant_state.bitsandbytes__{}", name_of(type));
}

ops::QuantFormat format_of(const NamedTensors& tensors, const std::string& name) {
  for (const QuantType type : {QuantType::nf4, QuantType::fp4}) {
    if (tensors.contains(name + state_suffix(type))) return {type, tensors.contains(name + ".nested_absmax")};
  }
  return {tensors.contains(name + fp8_scales) ? QuantType::fp8 : QuantType::none};
}

const Tensor& field(const NamedTensors& tensors, const std::string& name) {
  require(tensors.contains(name), "The model's quantised weights have no {}.", name);
  return tensors.at(name);
}

void fill(const Tensor& target, const Tensor& source, const std::string& name) {
  require(source.numel() == target.numel() && source.is_floating_point() == target.is_floating_point(),
          "The model's {} has {} elements of {}, where its format has {} of {}.", name, source.numel(),
          c10::toString(source.scalar_type()), target.numel(), c10::toString(target.scalar_type()));
  target.copy_(source.flatten());
}

ops::QuantizedMatrix read_four_bit(const NamedTensors& tensors, const std::string& name,
                                   ops::QuantFormat format) {
  const auto text = to_vector<uint8_t>(tensors.at(name + state_suffix(format.type)));
  const Json state = parse_json(std::string(text.begin(), text.end()));
  const auto shape = key_or<std::vector<int64_t>>(state, "shape", {});
  require(shape.size() == 2 && key_or<int>(state, "blocksize", 0) == ops::four_bit_block &&
              key_or<int>(state, "nested_blocksize", ops::nested_block) == ops::nested_block,
          "The model's {} is quantised as {}. Burnish reads matrices in blocks of {}.", name, state.dump(),
          ops::four_bit_block);
  // bnb_4bit_quant_storage may have relabelled the bytes.
  const Tensor codes = tensors.at(name).flatten().view(at::kByte);
  require(std::min(shape[0], shape[1]) > 0 && shape[0] <= 2 * codes.numel() / shape[1],
          "The model's {} has too few bytes for the shape {}.", name, shape);
  ops::QuantizedMatrix matrix =
      ops::empty_quantized(ops::quantized_layout(format, shape[0], shape[1]), codes.device());
  const ops::QuantizedFields fields(matrix);
  const auto read = [&](const Tensor& target, const char* suffix) {
    fill(target, field(tensors, name + suffix), name + suffix);
  };
  fill(fields.codes, codes, name);
  read(fields.scales, ".absmax");
  read(fields.table, ".quant_map");
  if (!format.is_nested) return matrix;
  read(fields.nested_scales, ".nested_absmax");
  read(fields.nested_map, ".nested_quant_map");
  require(state.contains("nested_offset"), "The quantisation state of the model's {} has no nested_offset.",
          name);
  fields.nested_offset.fill_(key_or<double>(state, "nested_offset", 0));
  return matrix;
}

ops::QuantizedMatrix read_fp8(const NamedTensors& tensors, const std::string& name, int64_t parts) {
  const Tensor& codes = tensors.at(name);
  const Tensor& scales = tensors.at(name + fp8_scales);
  require(codes.scalar_type() == at::kFloat8_e4m3fn && codes.dim() >= 2 && codes.numel() > 0,
          "The model's {} has FP8 scales, but is no matrix of E4M3 values.", name);
  const int64_t count = codes.dim() == 2 ? 1 : parts;
  const ops::QuantizedLayout layout =
      ops::quantized_layout({QuantType::fp8}, codes.numel() / codes.size(-1) / count, codes.size(-1));
  const int64_t across = divide_up(layout.columns, ops::fp8_tile);
  require(scales.dim() == codes.dim() && scales.size(-1) == across &&
              scales.numel() == count * divide_up(layout.rows, ops::fp8_tile) * across,
          "The model's {} of the shape {} has scales of the shape {}. Burnish reads FP8 with one scale for "
          "each {} by "
          "{} weights.",
          name, codes.sizes().vec(), scales.sizes().vec(), ops::fp8_tile, ops::fp8_tile);
  ops::QuantizedMatrix matrix{layout, at::zeros({count * layout.bytes}, codes.options().dtype(at::kByte))};
  for (int64_t index = 0; index < count; ++index) {
    const ops::QuantizedFields fields(matrix.share(index, count));
    fill(fields.codes, codes.view(at::kByte).reshape({count, -1})[index], name);
    fill(fields.scales, scales.reshape({count, -1})[index], name + fp8_scales);
  }
  return matrix;
}

}  // namespace

std::map<std::string, ops::QuantFormat> stored_formats(const NamedTensors& tensors) {
  std::map<std::string, ops::QuantFormat> formats;
  for (const auto& [name, tensor] : tensors) {
    if (const ops::QuantFormat format = format_of(tensors, name); format.type != QuantType::none)
      formats[name] = format;
  }
  return formats;
}

bool is_quantization_state(const std::string& name) {
  return name.ends_with(fp8_scales) || name.find(".weight.") != std::string::npos;
}

ops::QuantizedMatrix read_quantized(const NamedTensors& tensors, const std::string& name, int64_t parts) {
  const ops::QuantFormat format = format_of(tensors, name);
  require(format.type != QuantType::none, "The model's {} is not quantised, unlike the other experts.", name);
  return format.type == QuantType::fp8 ? read_fp8(tensors, name, parts)
                                       : read_four_bit(tensors, name, format);
}

Tensor read_values(const NamedTensors& tensors, const std::string& name) {
  const Tensor& stored = tensors.at(name);
  const QuantType type = format_of(tensors, name).type;
  if (type == QuantType::none) return stored.detach();
  const Tensor values = ops::dequantize(
      ops::Backend::plain, read_quantized(tensors, name, stored.dim() > 2 ? stored.size(0) : 1), at::kFloat);
  return type == QuantType::fp8 ? values.view(stored.sizes()) : values;
}

NamedTensors as_stored(const ops::QuantizedMatrix& part, const std::string& name) {
  const ops::QuantizedLayout& layout = part.layout;
  const ops::QuantizedFields fields(part);
  if (layout.format.type == QuantType::fp8) {
    return {{name, fields.codes.view(at::kFloat8_e4m3fn).view({layout.rows, layout.columns})},
            {name + fp8_scales, fields.scales.view({divide_up(layout.rows, ops::fp8_tile), -1})}};
  }
  NamedTensors tensors{{name, fields.codes.unsqueeze(1)},
                       {name + ".absmax", fields.scales},
                       {name + ".quant_map", fields.table}};
  Json state{{"quant_type", name_of(layout.format.type)},
             {"blocksize", ops::four_bit_block},
             {"dtype", "float32"},
             {"shape", {layout.rows, layout.columns}}};
  if (layout.format.is_nested) {
    tensors[name + ".nested_absmax"] = fields.nested_scales;
    tensors[name + ".nested_quant_map"] = fields.nested_map;
    state.update({{"nested_blocksize", ops::nested_block},
                  {"nested_dtype", "float32"},
                  {"nested_offset", fields.nested_offset.item<float>()}});
  }
  const std::string text = state.dump();
  tensors[name + state_suffix(layout.format.type)] =
      to_tensor(std::vector<uint8_t>(text.begin(), text.end()));
  return tensors;
}

}  // namespace burnish
