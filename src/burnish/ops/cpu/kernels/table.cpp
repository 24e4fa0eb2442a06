#include "burnish/ops/cpu/kernels/adamw.h"
#include "burnish/ops/cpu/kernels/attention.h"
#include "burnish/ops/cpu/kernels/elementwise.h"
#include "burnish/ops/cpu/kernels/head.h"
#include "burnish/ops/cpu/kernels/norm.h"
#include "burnish/ops/cpu/kernels/packing.h"
#include "burnish/ops/cpu/kernels/paged_attention.h"
#include "burnish/ops/cpu/kernels/product.h"
#include "burnish/ops/cpu/kernels/recurrent.h"
#include "burnish/ops/cpu/kernels/sampler.h"

namespace burnish::ops::cpu {

namespace level = BURNISH_LEVEL;

constinit const Kernels BURNISH_TABLE{
    .panel_columns = level::panel_columns,
    .dot_columns = level::dot_columns,
    .pack_left = level::pack<panel_rows>,
    .pack_right = level::pack<level::panel_columns>,
    .multiply = level::multiply,
    .multiply_by_dots = level::multiply_by_dots,
    .dequantize = level::dequantize,
    .add_norm = level::add_norm,
    .add_norm_backward = level::add_norm_backward,
    .swiglu = level::gated<level::silu>,
    .geglu = level::gated<level::gelu_tanh>,
    .gelu = level::gelu,
    .rope_and_store = level::rope_and_store,
    .qk_norm = level::qk_norm,
    .qk_norm_backward = level::qk_norm_backward,
    .dropout = level::dropout,
    .sum_of_squares = level::sum_of_squares,
    .adamw = level::adamw,
    .score_logits = level::score_logits,
    .logit_gradients = level::logit_gradients,
    .sample = level::sample,
    .attend_segment = level::attend_segment,
    .paged_attention = level::paged_attention,
    .causal_conv = level::causal_conv,
    .conv_input_gradient = level::conv_input_gradient,
    .delta_chunks = level::delta_chunks<float>,
    .bfloat16_delta_chunks = level::delta_chunks<uint16_t>,
    .delta_step = level::delta_step,
};

}  // namespace burnish::ops::cpu
