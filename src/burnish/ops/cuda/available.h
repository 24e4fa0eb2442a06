#pragma once

namespace burnish::ops::cuda {

/// Whether the kernels were built, and not only for GPUs newer than this one.
bool available();

}  // namespace burnish::ops::cuda
