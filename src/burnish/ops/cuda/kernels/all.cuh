#pragma once

// Defines `run(arguments)`, the code of one thread, for every type in `Kernel`.

#include "burnish/ops/cuda/kernels/activation.cuh"
#include "burnish/ops/cuda/kernels/adamw.cuh"
#include "burnish/ops/cuda/kernels/causal_conv.cuh"
#include "burnish/ops/cuda/kernels/delta_rule.cuh"
#include "burnish/ops/cuda/kernels/dropout.cuh"
#include "burnish/ops/cuda/kernels/grouped_matmul.cuh"
#include "burnish/ops/cuda/kernels/head.cuh"
#include "burnish/ops/cuda/kernels/lora.cuh"
#include "burnish/ops/cuda/kernels/norm.cuh"
#include "burnish/ops/cuda/kernels/paged_attention.cuh"
#include "burnish/ops/cuda/kernels/qk_norm.cuh"
#include "burnish/ops/cuda/kernels/qkv.cuh"
#include "burnish/ops/cuda/kernels/quantized.cuh"
#include "burnish/ops/cuda/kernels/sampler.cuh"
