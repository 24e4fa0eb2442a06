#pragma once

// Frozen matrices in 4 or 8 bits, and the products with them. Weights decode to float32, and are then rounded
// to the compute dtype.

#include "burnish/core/range.h"
#include "burnish/ops/grouped_matmul.h"
#include "burnish/ops/quantized_layout.h"

namespace burnish::ops {

QuantizedLayout quantized_layout(QuantFormat format, int64_t rows, int64_t columns);

/// A weight [outputs, inputs].
struct QuantizedMatrix {
  QuantizedLayout layout;
  Tensor bytes;  ///< [parts * layout.bytes] uint8

  int64_t parts() const { return bytes.numel() / layout.bytes; }
  int64_t rows() const { return parts() * layout.rows; }

  /// One of `count` equal shares of its parts, such as an expert's.
  QuantizedMatrix share(int64_t index, int64_t count) const {
    return {layout, bytes.view({count, -1})[index]};
  }
};

/// Flat views of a matrix that has one part. Those that its format lacks are absent.
struct QuantizedFields {
  explicit QuantizedFields(const QuantizedMatrix& part);

  Tensor codes;   ///< uint8. The first of two 4-bit codes is in the high half.
  Tensor scales;  ///< uint8 if they are nested. This and the rest are otherwise float32.
  Tensor table;
  Tensor nested_scales;
  Tensor nested_map;
  Tensor nested_offset;
};

/// A matrix of one part, whose bytes are zero.
QuantizedMatrix empty_quantized(const QuantizedLayout& layout, at::Device device);

/// Encodes a matrix in NF4 or FP4 as bitsandbytes does. It is copied to `device` a few rows at a time.
QuantizedMatrix quantize(const Tensor& matrix, QuantFormat format, at::Device device);

/// The 256 values of bitsandbytes' 8-bit "dynamic" code in ascending order, on the host.
const Tensor& dynamic_map(bool is_signed);

/// Encodes float32 values in blocks of `size`, each by the nearest entry of `map` to its share of the block's
/// largest magnitude. Returns the uint8 codes and those magnitudes.
std::pair<Tensor, Tensor> encode_blocks(const Tensor& values, const Tensor& map, int64_t size);
Tensor decode_blocks(const Tensor& codes, const Tensor& scales, const Tensor& map, int64_t size);

/// [outputs, inputs]. Only the plain definition takes rows whose length is no multiple of `decoded_run`.
Tensor dequantize(Backend backend, const QuantizedMatrix& matrix, at::ScalarType dtype);

/// As in matmul.h, with `out` in the compute dtype. For the few rows of a decode step, `linear` reads the
/// codes directly. Otherwise the matrix is decoded for the duration of the call.
void linear(Backend backend, const Tensor& input, const QuantizedMatrix& weight, const Tensor& bias,
            const Tensor& out);
void matmul(Backend backend, const Tensor& left, const QuantizedMatrix& right, const Tensor& out,
            Write write);

/// The experts' weights, of which each has an equal share, or their transposes.
struct QuantizedExperts {
  QuantizedMatrix weights;
  bool is_transposed = false;
};

/// As in grouped_matmul.h, replacing `out`. It never decodes more than one expert at a time.
void grouped_matmul(Backend backend, const Tensor& left, const QuantizedExperts& right,
                    const ExpertGroups& groups, const Tensor& out);

}  // namespace burnish::ops
