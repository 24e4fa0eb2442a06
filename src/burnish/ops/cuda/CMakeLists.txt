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

# burnish_cuda_device defines device.h. A program links it directly, or the tests' version for the host.
find_cuda(no_kernels_reason)
if(no_kernels_reason)
  message(STATUS "Burnish: no CUDA kernels, since ${no_kernels_reason}")
  add_library(burnish_cuda_device OBJECT no_device/no_device.cpp)
  target_link_libraries(burnish_cuda_device PRIVATE burnish_settings burnish_torch)
  return()
endif()

find_package(CUDAToolkit REQUIRED QUIET)
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Machine code for Ampere, Hopper and Blackwell. Any other later GPU compiles Hopper's PTX when it starts.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
endif()
enable_language(CUDA)
message(STATUS "Burnish: CUDA kernels for ${CMAKE_CUDA_ARCHITECTURES}")

# The CUDA runtime that torch itself loads, so that a process has only one.
find_library(BURNISH_CUDART libcudart.so.${TORCH_CUDA} REQUIRED
             HINTS "${TORCH_ROOT}/../nvidia/cu${TORCH_CUDA}/lib" "${TORCH_ROOT}/../nvidia/cuda_runtime/lib"
                   "${CUDAToolkit_LIBRARY_DIR}" NO_CACHE)
add_library(burnish_cuda_runtime INTERFACE)
target_include_directories(burnish_cuda_runtime SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(burnish_cuda_runtime INTERFACE "${BURNISH_CUDART}")
# nvcc compiles the architectures in parallel.
target_compile_options(burnish_cuda_runtime INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:--threads=0>")

# Apart, so that nvcc sees nothing of LibTorch. CMake 3.25 knows no later standard for it.
add_library(burnish_cuda_kernels STATIC device/entry.cu)
set_target_properties(burnish_cuda_kernels PROPERTIES CUDA_STANDARD 17)
target_link_libraries(burnish_cuda_kernels PRIVATE burnish_settings PUBLIC burnish_cuda_runtime)

add_library(burnish_cuda_device OBJECT device/runtime.cpp)
target_link_libraries(burnish_cuda_device PRIVATE burnish_settings burnish_torch burnish_cuda_kernels torch_cuda
                                                  c10_cuda)
