option(BURNISH_CUDA "Build the CUDA kernels if nvcc and the torch wheel allow it" ON)

# The operators: host code that is the same with or without CUDA.
file(GLOB cuda_sources CONFIGURE_DEPENDS *.cpp)
add_library(burnish_cuda STATIC ${cuda_sources})
burnish_use_aten(burnish_cuda)
target_link_libraries(burnish_ops PUBLIC burnish_cuda)

# Sets `reason` to why the kernels cannot be built, if they cannot.
function(find_cuda reason)
  if(NOT BURNISH_CUDA OR NOT TORCH_CUDA)
    set(${reason} "BURNISH_CUDA is off, or the torch wheel has no CUDA" PARENT_SCOPE)
    return()
  endif()
  find_package(CUDAToolkit QUIET)
  if(NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT CUDAToolkit_VERSION_MAJOR EQUAL TORCH_CUDA)
    set(${reason} "the torch wheel needs nvcc ${TORCH_CUDA}, which was not found" PARENT_SCOPE)
    return()
  endif()
  set(ENV{CUDACXX} "${CUDAToolkit_NVCC_EXECUTABLE}")
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    set(${reason} "${CUDAToolkit_NVCC_EXECUTABLE} cannot compile a test program" PARENT_SCOPE)
  endif()
endfunction()

# burnish_cuda_device defines device.h. A program links it directly, or the tests' burnish_cuda_on_host.
find_cuda(no_kernels_reason)
if(no_kernels_reason)
  message(STATUS "Burnish: no CUDA kernels, since ${no_kernels_reason}")
  add_library(burnish_cuda_device OBJECT no_device/no_device.cpp)
  target_link_libraries(burnish_cuda_device PRIVATE burnish_settings burnish_torch)
  return()
endif()

if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CUDA)
message(STATUS "Burnish: CUDA kernels for ${CMAKE_CUDA_ARCHITECTURES}")

# Apart, so that nvcc sees nothing of LibTorch. CMake 3.25 knows no later standard for it.
add_library(burnish_cuda_kernels STATIC device/entry.cu)
set_target_properties(burnish_cuda_kernels PROPERTIES CUDA_STANDARD 17)
target_link_libraries(burnish_cuda_kernels PRIVATE burnish_settings PUBLIC CUDA::cudart_static)

add_library(burnish_cuda_device OBJECT device/runtime.cpp)
target_link_libraries(burnish_cuda_device PRIVATE burnish_settings burnish_torch burnish_cuda_kernels torch_cuda
                                                  c10_cuda)
