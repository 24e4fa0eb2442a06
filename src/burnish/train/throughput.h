#pragma once

#include "burnish/model/model.h"

namespace burnish {

/// The device's rate, in FLOP/s, on the model's largest kind of matrix product with `rows` rows.
double measure_gemm_rate(const Model& model, int64_t rows);

}  // namespace burnish
