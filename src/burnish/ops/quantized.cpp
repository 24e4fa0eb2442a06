#include "burnish/ops/quantized.h"

#include <cmath>

#include "burnish/core/numbers.h"
#include "burnish/ops/dispatch.h"

namespace burnish::ops {
namespace {

/// Up to this many rows, decoding a matrix into memory would take longer than the product.
constexpr int64_t max_fused_rows = 192;

int64_t size_of(const QuantizedLayout& layout) {
  return int64_t{layout.rows} * layout.columns;
}

int64_t scale_count(const QuantizedLayout& layout) {
  if (layout.format.type != QuantType::fp8) return divide_up(size_of(layout), four_bit_block);
  return divide_up(layout.rows, fp8_tile) * divide_up(layout.columns, fp8_tile);
}

int64_t code_bytes(const QuantizedLayout& layout) {
  return divide_up(size_of(layout), layout.format.type == QuantType::fp8 ? 1 : 2);
}

Tensor four_bit_table(QuantType type) {
  if (type == QuantType::fp4)
    return to_tensor<float>({0, 0.0625, 8, 12, 4, 6, 2, 3, 0, -0.0625, -8, -12, -4, -6, -2, -3}) / 12;
  return to_tensor<float>({-1.0F, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F,
                           -0.28444138169288635F, -0.18477343022823334F, -0.09105003625154495F, 0.0F,
                           0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F,
                           0.33791524171829224F, 0.44070982933044434F, 0.5626170039176941F,
                           0.7229568362236023F, 1.0F});
}

Tensor make_dynamic_map(bool is_signed) {
  std::vector<Tensor> values{to_tensor<float>({0, 1})};
  for (int decade = 0; decade < 7; ++decade) {
    const Tensor edges = at::linspace(0.1, 1, ((is_signed ? 1 : 2) << decade) + 1, at::kFloat);
    values.push_back((edges.slice(0, 0, -1) + edges.slice(0, 1)) / 2 * std::pow(10.0, decade - 6));
    if (is_signed) values.push_back(-values.back());
  }
  return std::get<0>(at::cat(values).sort());
}

/// [blocks, size], padded with zeros.
Tensor in_blocks(const Tensor& values, int64_t size) {
  const int64_t padding = round_up(values.numel(), size) - values.numel();
  return (padding > 0 ? at::constant_pad_nd(values, {0, padding}) : values).view({-1, size});
}

Tensor look_up(const Tensor& table, const Tensor& codes) {
  return table.index_select(0, codes.to(at::kInt));
}

Tensor decode_part(const QuantizedMatrix& part) {
  const QuantizedLayout& layout = part.layout;
  const QuantizedFields fields(part);
  if (layout.format.type == QuantType::fp8) {
    const Tensor table = at::arange(256, at::kInt).to(at::kByte).view(at::kFloat8_e4m3fn).to(at::kFloat);
    const Tensor scales = fields.scales.view({divide_up(layout.rows, fp8_tile), 1, -1, 1})
                              .expand({-1, fp8_tile, -1, fp8_tile})
                              .flatten(2)
                              .flatten(0, 1);
    return look_up(table.to(part.bytes.device()), fields.codes).view({layout.rows, layout.columns}) *
           scales.narrow(0, 0, layout.rows).narrow(1, 0, layout.columns);
  }
  const Tensor scales = layout.format.is_nested ? decode_blocks(fields.scales, fields.nested_scales,
                                                                fields.nested_map, nested_block) +
                                                      fields.nested_offset
                                                : fields.scales;
  const Tensor codes = at::stack({at::bitwise_right_shift(fields.codes, 4), fields.codes & 15}, 1).flatten();
  return decode_blocks(codes.narrow(0, 0, size_of(layout)), scales, fields.table, four_bit_block)
      .view({layout.rows, layout.columns});
}

void check_matrix(Backend backend, const QuantizedMatrix& matrix) {
  check_tensor("A quantised matrix", matrix.bytes, {matrix.parts() * matrix.layout.bytes}, at::kByte);
  require(backend == Backend::plain || matrix.layout.columns % decoded_run == 0,
          "A quantised matrix needs a multiple of {} columns, but has {}.", decoded_run,
          matrix.layout.columns);
}

}  // namespace

namespace plain {

void dequantize(const QuantizedMatrix& matrix, const Tensor& out) {
  const int64_t parts = matrix.parts();
  for (int64_t index = 0; index < parts; ++index)
    out.unflatten(0, {parts, -1})[index].copy_(decode_part(matrix.share(index, parts)));
}

void quantized_linear(const Tensor& input, const QuantizedMatrix& weight, const Tensor& bias,
                      const Tensor& out) {
  linear(Backend::plain, input, ops::dequantize(Backend::plain, weight, input.scalar_type()), bias, out);
}

void quantized_grouped_matmul(const Tensor& left, const QuantizedExperts& right, const ExpertGroups& groups,
                              const Tensor& out) {
  for_each_expert(groups, [&](int64_t expert, const Tensor& picks) {
    const Tensor weight =
        ops::dequantize(Backend::plain, right.weights.share(expert, groups.experts()), left.scalar_type());
    out.index_copy_(0, picks, rows_of(left, picks, groups).mm(right.is_transposed ? weight.t() : weight));
  });
}

}  // namespace plain

QuantizedLayout quantized_layout(QuantFormat format, int64_t rows, int64_t columns) {
  constexpr int64_t alignment = 128;
  QuantizedLayout layout{format, c10::checked_convert<int>(rows, "a count of rows"),
                         c10::checked_convert<int>(columns, "a count of columns")};
  const int64_t scales = scale_count(layout);
  const int64_t floats = format.is_nested
                             ? QuantizedLayout::nested_scales_index + divide_up(scales, nested_block)
                             : QuantizedLayout::nested_offset_index;
  layout.scales_start = floats * float_bytes;
  layout.codes_start =
      round_up(layout.scales_start + scales * (format.is_nested ? 1 : float_bytes), alignment);
  layout.bytes = round_up(layout.codes_start + code_bytes(layout), alignment);
  return layout;
}

QuantizedFields::QuantizedFields(const QuantizedMatrix& part)
    : codes(part.bytes.narrow(0, part.layout.codes_start, code_bytes(part.layout))) {
  const QuantizedLayout& layout = part.layout;
  const Tensor floats = part.bytes.view(at::kFloat);
  const int64_t count = scale_count(layout);
  if (layout.format.type != QuantType::fp8) table = floats.narrow(0, 0, 16);
  if (!layout.format.is_nested) {
    scales = floats.narrow(0, layout.scales_start / float_bytes, count);
    return;
  }
  scales = part.bytes.narrow(0, layout.scales_start, count);
  nested_scales = floats.narrow(0, QuantizedLayout::nested_scales_index, divide_up(count, nested_block));
  nested_map = floats.narrow(0, QuantizedLayout::nested_map_index, 256);
  nested_offset = floats.narrow(0, QuantizedLayout::nested_offset_index, 1);
}

QuantizedMatrix empty_quantized(const QuantizedLayout& layout, at::Device device) {
  return {layout, at::zeros({layout.bytes}, at::device(device).dtype(at::kByte))};
}

const Tensor& dynamic_map(bool is_signed) {
  static const std::array maps{make_dynamic_map(/*is_signed=*/false), make_dynamic_map(/*is_signed=*/true)};
  return maps.at(is_signed ? 1 : 0);
}

std::pair<Tensor, Tensor> encode_blocks(const Tensor& values, const Tensor& map, int64_t size) {
  const Tensor blocks = in_blocks(values, size);
  const Tensor scales = blocks.abs().amax(1);
  const Tensor shares = blocks * scales.clamp_min(1e-38).reciprocal().unsqueeze(1);
  const Tensor codes = at::bucketize(shares, (map.slice(0, 0, -1) + map.slice(0, 1)) / 2, /*out_int32=*/true);
  return {codes.flatten().narrow(0, 0, values.numel()).to(at::kByte), scales};
}

Tensor decode_blocks(const Tensor& codes, const Tensor& scales, const Tensor& map, int64_t size) {
  return (in_blocks(look_up(map, codes), size) * scales.unsqueeze(1)).flatten().narrow(0, 0, codes.numel());
}

QuantizedMatrix quantize(const Tensor& matrix, QuantFormat format, at::Device device) {
  require(format.type == QuantType::nf4 || format.type == QuantType::fp4,
          "Burnish encodes only NF4 and FP4.");
  QuantizedMatrix result = empty_quantized(quantized_layout(format, matrix.size(0), matrix.size(1)), device);
  const QuantizedFields fields(result);
  const Tensor table = four_bit_table(format.type);
  fields.table.copy_(table);
  const auto [ascending, order] = table.sort(/*stable=*/true, 0, /*descending=*/false);
  const Tensor map = ascending.to(device);
  const Tensor code_of_entry = order.to(device, at::kByte);

  // A band of rows is a whole number of blocks. On the host it stays in the cache.
  const int64_t band =
      round_up(divide_up(device.is_cpu() ? 1 << 18 : 1 << 23, matrix.size(1)), four_bit_block);
  std::vector<Tensor> all_scales;
  for (int64_t row = 0; row < matrix.size(0); row += band) {
    const Tensor values = matrix.slice(0, row, row + band).to(device).to(at::kFloat).reshape({-1});
    const auto [entries, scales] = encode_blocks(in_blocks(values, 2).flatten(), map, four_bit_block);
    const Tensor pairs = look_up(code_of_entry, entries).view({-1, 2});
    fields.codes.narrow(0, row * matrix.size(1) / 2, pairs.size(0))
        .copy_(pairs.select(1, 1).add(pairs.select(1, 0), 16));
    all_scales.push_back(scales);
  }
  const Tensor scales = at::cat(all_scales);
  if (!format.is_nested) {
    fields.scales.copy_(scales);
    return result;
  }
  fields.nested_offset.copy_(scales.mean());
  fields.nested_map.copy_(dynamic_map(/*is_signed=*/true));
  const auto [codes, nested_scales] =
      encode_blocks(scales - fields.nested_offset, fields.nested_map, nested_block);
  fields.scales.copy_(codes);
  fields.nested_scales.copy_(nested_scales);
  return result;
}

Tensor dequantize(Backend backend, const QuantizedMatrix& matrix, at::ScalarType dtype) {
  check_matrix(backend, matrix);
  Tensor out = matrix.bytes.new_empty({matrix.rows(), matrix.layout.columns}, dtype);
  dispatch(backend, plain::dequantize, cpu::dequantize, cuda::dequantize)(matrix, out);
  return out;
}

void linear(Backend backend, const Tensor& input, const QuantizedMatrix& weight, const Tensor& bias,
            const Tensor& out) {
  const at::ScalarType dtype = compute_dtype("A matrix", input);
  if (input.size(0) > max_fused_rows)
    return linear(backend, input, dequantize(backend, weight, dtype), bias, out);
  check_matrix(backend, weight);
  check_tensor("The input", input, {input.size(0), weight.layout.columns}, dtype);
  check_optional_tensor("The bias", bias, {weight.rows()}, dtype);
  require(out.sizes() == at::IntArrayRef{input.size(0), weight.rows()} && out.scalar_type() == dtype,
          "A product with {} rows of weights cannot fill {}.", weight.rows(), out.sizes());
  if (out.numel() == 0) return;
  dispatch(backend, plain::quantized_linear, cpu::quantized_linear, cuda::quantized_linear)(input, weight,
                                                                                            bias, out);
}

void matmul(Backend backend, const Tensor& left, const QuantizedMatrix& right, const Tensor& out,
            Write write) {
  matmul(backend, left, dequantize(backend, right, left.scalar_type()), out, write);
}

void grouped_matmul(Backend backend, const Tensor& left, const QuantizedExperts& right,
                    const ExpertGroups& groups, const Tensor& out) {
  check_matrix(backend, right.weights);
  require(right.weights.parts() % groups.experts() == 0, "{} quantised parts cannot belong to {} experts.",
          right.weights.parts(), groups.experts());
  int64_t inner = right.weights.rows() / groups.experts();
  int64_t columns = right.weights.layout.columns;
  if (right.is_transposed) std::swap(inner, columns);
  check_grouped_product(left, {groups.experts(), inner, columns}, groups, out);
  if (out.numel() == 0) return;
  dispatch(backend, plain::quantized_grouped_matmul, cpu::quantized_grouped_matmul,
           cuda::quantized_grouped_matmul)(left, right, groups, out);
}

}  // namespace burnish::ops
