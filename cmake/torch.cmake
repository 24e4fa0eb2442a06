# The target burnish_torch: LibTorch, fmt and pybind11 from the torch wheel, and nlohmann-json from its own.
# The wheel is linked by path because find_package(Torch) wants a CUDA toolkit even for a CPU build.

function(find_python_package name result)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0], end='')"
    OUTPUT_VARIABLE folder RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no package ${name}. `make build` installs it.")
  endif()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

find_python_package(torch TORCH_ROOT)
find_python_package(nlohmann_json JSON_ROOT)
cmake_path(REPLACE_FILENAME TORCH_ROOT nvidia OUTPUT_VARIABLE NVIDIA_ROOT)

# TORCH_RELEASE is like 2.11, and TORCH_CUDA like 13, or empty.
file(READ "${TORCH_ROOT}/version.py" torch_versions)
string(REGEX MATCH "__version__ = '([0-9]+\\.[0-9]+)" found "${torch_versions}")
set(TORCH_RELEASE "${CMAKE_MATCH_1}")
string(REGEX MATCH "\ncuda[^=]*= '([0-9]+)" found "${torch_versions}")
set(TORCH_CUDA "${CMAKE_MATCH_1}")
if(TORCH_RELEASE VERSION_LESS 2.11)
  message(FATAL_ERROR "Burnish needs torch 2.11 or later, but ${Python_EXECUTABLE} has torch ${TORCH_RELEASE}.")
endif()

# Where an installed library finds LibTorch, and the CUDA runtime that torch's wheel depends on.
set(TORCH_RPATH "$ORIGIN/../torch/lib" "$ORIGIN/../nvidia/cu${TORCH_CUDA}/lib" "$ORIGIN/../nvidia/cuda_runtime/lib")

add_library(burnish_torch INTERFACE)
target_include_directories(burnish_torch SYSTEM INTERFACE "${TORCH_ROOT}/include" "${JSON_ROOT}/include")
target_link_directories(burnish_torch INTERFACE "${TORCH_ROOT}/lib")
target_link_libraries(burnish_torch INTERFACE torch_cpu c10)

# at::parallel_for is a template that runs on one thread unless its caller is compiled with OpenMP.
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  # Linked by name, not by path: the copy to load is the wheel's, so that the process has one pool of threads.
  set_target_properties(OpenMP::OpenMP_CXX PROPERTIES INTERFACE_LINK_LIBRARIES "${OpenMP_CXX_LIB_NAMES}")
  target_link_libraries(burnish_torch INTERFACE OpenMP::OpenMP_CXX)
endif()
