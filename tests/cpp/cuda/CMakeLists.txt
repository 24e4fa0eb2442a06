# Linked in place of burnish_cuda_device, this lets Backend::cuda run on CPU tensors.
add_library(burnish_cuda_on_host OBJECT host/block.cpp host/device.cpp host/stand_ins.cpp)
burnish_use_aten(burnish_cuda_on_host)
target_include_directories(burnish_cuda_on_host PRIVATE "${PROJECT_SOURCE_DIR}/tests/cpp")
# Kernels read arrays as vectors of words, and their `#pragma unroll` is nvcc's.
set_source_files_properties(host/device.cpp PROPERTIES COMPILE_OPTIONS "-fno-strict-aliasing;-Wno-unknown-pragmas")
set_source_files_properties(host/block.cpp host/device.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)

burnish_test(burnish_cuda_tests burnish_ops burnish_core burnish_cuda_on_host)
