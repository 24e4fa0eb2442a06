# The kernels' source on the host. It needs LibTorch's headers, but not its libraries.
add_library(burnish_kernels_on_host OBJECT host/block.cpp host/device.cpp)
target_link_libraries(burnish_kernels_on_host PUBLIC burnish_settings)
target_include_directories(burnish_kernels_on_host PUBLIC "${PROJECT_SOURCE_DIR}/tests/cpp")
target_include_directories(burnish_kernels_on_host SYSTEM PUBLIC "${TORCH_ROOT}/include" "${JSON_ROOT}/include")
# Kernels read arrays as vectors of words, and their `#pragma unroll` is nvcc's.
target_compile_options(burnish_kernels_on_host PRIVATE -fno-strict-aliasing -Wno-unknown-pragmas)

add_library(burnish_cuda_only_operators OBJECT host/stand_ins.cpp)
burnish_use_aten(burnish_cuda_only_operators)

# Linked in place of burnish_cuda_device, those two let Backend::cuda run on CPU tensors.
set(cuda_on_host burnish_kernels_on_host burnish_cuda_only_operators)
set(cuda_on_host ${cuda_on_host} PARENT_SCOPE)

burnish_test(burnish_cuda_tests burnish_ops burnish_core ${cuda_on_host})
