option(BURNISH_CUDA "Build the CUDA kernels if nvcc and the torch wheel allow it" ON)

# The operators: host code that is the same with or without CUDA.
file(GLOB cuda_sources CONFIGURE_DEPENDS *.cpp)
add_library(burnish_cuda STATIC ${cuda_sources})
burnish_use_aten(burnish_cuda)
target_link_libraries(burnish_ops PUBLIC burnish_cuda)

# Sets NVCC and NVCC_RELEASE, or sets `reason` to why the kernels cannot be built.
function(find_nvcc reason)
  if(NOT BURNISH_CUDA OR NOT TORCH_CUDA)
    set(${reason} "BURNISH_CUDA is off, or the torch wheel has no CUDA" PARENT_SCOPE)
    return()
  endif()
  # The user's choice comes first, then PyPI's nvcc, which is a build requirement, and then a toolkit's.
  set(nvcc ${CMAKE_CUDA_COMPILER})
  if(NOT nvcc AND DEFINED ENV{CUDACXX})
    set(nvcc "$ENV{CUDACXX}")
  endif()
  find_program(nvcc nvcc HINTS "${NVIDIA_ROOT}/cu${TORCH_CUDA}/bin" "${CUDAToolkit_ROOT}/bin" "$ENV{CUDA_HOME}/bin"
               PATHS /usr/local/cuda/bin NO_CMAKE_PATH NO_CMAKE_ENVIRONMENT_PATH NO_CACHE)
  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner)
  if(NOT banner MATCHES "release (${TORCH_CUDA}\\.[0-9]+)")
    set(${reason} "the torch wheel needs nvcc ${TORCH_CUDA}, which was not found" PARENT_SCOPE)
    return()
  endif()
  set(NVCC "${nvcc}" PARENT_SCOPE)
  set(NVCC_RELEASE "${CMAKE_MATCH_1}" PARENT_SCOPE)
endfunction()

# burnish_cuda_device defines device.h. A program links it directly, or the tests' version for the host.
find_nvcc(no_kernels_reason)
if(no_kernels_reason)
  message(STATUS "Burnish: no CUDA kernels, since ${no_kernels_reason}")
  add_library(burnish_cuda_device OBJECT no_device/no_device.cpp)
  target_link_libraries(burnish_cuda_device PRIVATE burnish_settings burnish_torch)
  return()
endif()

set(CMAKE_CUDA_COMPILER "${NVCC}" CACHE FILEPATH "nvcc")
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Machine code for Turing, Ampere, Hopper and Blackwell. Any other later GPU compiles Hopper's PTX when it starts.
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
  if(NVCC_RELEASE VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
endif()
# CMake links a test program with nvcc, and PyPI's nvcc 13.0 looks for its libraries in a lib64 that it lacks.
set(ENV{LIBRARY_PATH} "$ENV{LIBRARY_PATH}:${NVIDIA_ROOT}/cu${TORCH_CUDA}/lib")
enable_language(CUDA)
message(STATUS "Burnish: CUDA kernels for ${CMAKE_CUDA_ARCHITECTURES}, by ${NVCC}")

# The CUDA runtime that torch itself loads, so that a process has only one.
find_library(BURNISH_CUDART libcudart.so.${TORCH_CUDA} REQUIRED
             HINTS "${NVIDIA_ROOT}/cu${TORCH_CUDA}/lib" "${NVIDIA_ROOT}/cuda_runtime/lib"
                   ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} NO_CACHE)
add_library(burnish_cuda_runtime INTERFACE)
target_include_directories(burnish_cuda_runtime SYSTEM INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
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
