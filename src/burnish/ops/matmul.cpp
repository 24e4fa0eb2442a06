#include "burnish/ops/matmul.h"

#include "burnish/ops/dispatch.h"

namespace burnish::ops {
namespace plain {

void matmul(const Tensor& left, const Tensor& right, const Tensor& out, Write write) {
  const Tensor wide_left = left.to(out.scalar_type());
  const Tensor wide_right = right.to(out.scalar_type());
  out.copy_(write == Write::add ? at::addmm(out, wide_left, wide_right) : at::mm(wide_left, wide_right));
}

void linear(const Tensor& input, const Tensor& weight, const Tensor& bias, const Tensor& out) {
  if (bias.defined()) out.copy_(bias);
  matmul(input, weight.t(), out, bias.defined() ? Write::add : Write::replace);
}

}  // namespace plain

namespace {

void check_product(const Tensor& left, const Tensor& right, const Tensor& out) {
  require(left.dim() == 2 && right.dim() == 2 && left.size(1) == right.size(0) &&
              out.sizes() == at::IntArrayRef{left.size(0), right.size(1)},
          "Cannot multiply {} by {} into {}.", left.sizes(), right.sizes(), out.sizes());
  const at::ScalarType dtype = compute_dtype("A matrix", left);
  require(right.scalar_type() == dtype && (out.scalar_type() == dtype || out.scalar_type() == at::kFloat),
          "Cannot multiply {} by {} into {}.", c10::toString(dtype), c10::toString(right.scalar_type()),
          c10::toString(out.scalar_type()));
}

/// The stride of a dimension of size 1 is arbitrary, yet LibTorch may give it to cuBLASLt as the leading
/// dimension, which must be at least a row's length.
Tensor with_valid_strides(const Tensor& matrix) {
  if (!matrix.is_cuda() || !matrix.is_contiguous() || matrix.stride(0) >= matrix.size(1)) return matrix;
  return matrix.as_strided(matrix.sizes(), {matrix.size(1), 1});
}

}  // namespace

void matmul(Backend backend, const Tensor& left, const Tensor& right, const Tensor& out, Write write) {
  check_product(left, right, out);
  dispatch(backend, plain::matmul, cpu::matmul, cuda::matmul)(
      with_valid_strides(left), with_valid_strides(right), with_valid_strides(out), write);
}

void linear(Backend backend, const Tensor& input, const Tensor& weight, const Tensor& bias,
            const Tensor& out) {
  check_product(input, weight.t(), out);
  check_optional_tensor("The bias", bias, {weight.size(0)}, weight.scalar_type());
  dispatch(backend, plain::linear, cpu::linear, cuda::linear)(
      with_valid_strides(input), with_valid_strides(weight), bias, with_valid_strides(out));
}

}  // namespace burnish::ops
