#pragma once

namespace burnish::ops::cuda {

/// Whether this build has CUDA kernels that can run on the current GPU.
bool available();

}  // namespace burnish::ops::cuda
