#pragma once

// `run(arguments)` for every kind of Kernel: what one thread does.

#include "burnish/ops/cuda/kernels/activation.cuh"
#include "burnish/ops/cuda/kernels/adamw.cuh"
#include "burnish/ops/cuda/kernels/dropout.cuh"
#include "burnish/ops/cuda/kernels/head.cuh"
#include "burnish/ops/cuda/kernels/norm.cuh"
#include "burnish/ops/cuda/kernels/paged_attention.cuh"
#include "burnish/ops/cuda/kernels/qkv.cuh"
#include "burnish/ops/cuda/kernels/sampler.cuh"
