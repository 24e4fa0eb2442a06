# For the same GPUs as the other kernels. A language is enabled only in the folder that asks.
get_target_property(CMAKE_CUDA_ARCHITECTURES burnish_cuda_kernels CUDA_ARCHITECTURES)
enable_language(CUDA)

add_library(burnish_sparse_kernels STATIC entry.cu)
set_target_properties(burnish_sparse_kernels PROPERTIES CUDA_STANDARD 17)
target_link_libraries(burnish_sparse_kernels PRIVATE burnish_settings PUBLIC burnish_cuda_runtime)

add_library(burnish_sparse_device OBJECT runtime.cpp)
target_link_libraries(burnish_sparse_device PRIVATE burnish_settings burnish_torch burnish_sparse_kernels torch_cuda
                                                    c10_cuda)
