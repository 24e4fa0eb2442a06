#include "burnish/ops/dropout.h"

#include <cmath>

#include "burnish/ops/dispatch.h"
#include "burnish/ops/random_bits.h"

namespace burnish::ops {
namespace plain {

Tensor dropout(const Tensor& input, const Tensor& keys, int64_t site, float probability) {
  const Tensor bits = random_rows(derive_keys(keys, at::full_like(keys, site)), input.size(1));
  const Tensor dropped = bits < static_cast<int64_t>(std::ceil(probability * 0x1p32));
  return (input.to(at::kFloat) / (1 - probability)).masked_fill_(dropped, 0).to(input.scalar_type());
}

}  // namespace plain

Tensor dropout(Backend backend, const Tensor& input, const Tensor& keys, int64_t site, float probability) {
  require(probability >= 0 && probability < 1,
          "A dropout probability must be at least 0 and below 1, but is {}.", probability);
  check_tensor("Dropout's input", input, {input.size(0), input.size(1)},
               compute_dtype("Dropout's input", input));
  check_tensor("Dropout's keys", keys, {input.size(0)}, at::kLong);
  return dispatch(backend, plain::dropout, cpu::dropout, cuda::dropout)(input, keys, site, probability);
}

}  // namespace burnish::ops
