cmake_minimum_required(VERSION 3.25)
file(STRINGS python/burnish/__init__.py version REGEX "^__version__ = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(burnish VERSION ${version} LANGUAGES CXX)

option(BURNISH_TESTS "Build the C++ tests" OFF)
option(BURNISH_UNITY "Compile each folder as one unit. Off, one file rebuilds sooner and all of them later" ON)
option(BURNISH_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CUDA_RUNTIME_LIBRARY None)  # burnish_cuda_runtime names it.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(BURNISH_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-Og -g1 -D_GLIBCXX_ASSERTIONS")
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

find_program(CCACHE ccache)
if(CCACHE)
  # ccache passes over anything that uses a precompiled header unless told these two are harmless.
  # The other settings spare it preprocessing each file, and reading that header's 400 MB for each.
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CMAKE_COMMAND}" -E env CCACHE_SLOPPINESS=pch_defines,time_macros
                                  CCACHE_DEPEND=1 CCACHE_INODECACHE=1 "${CCACHE}")
  set(CMAKE_CUDA_COMPILER_LAUNCHER "${CCACHE}")
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/torch.cmake)

add_library(burnish_settings INTERFACE)
target_include_directories(burnish_settings INTERFACE "${PROJECT_SOURCE_DIR}/src")
# Options are written as designated initialisers, which leave the other members at their defaults.
target_compile_options(burnish_settings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

# Most of a file's compile time goes to templates that its neighbours instantiate too.
function(burnish_compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${BURNISH_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP "${group}")
  endforeach()
endfunction()

# Gives a target LibTorch, and the precompiled header that burnish_core builds.
function(burnish_use_aten target)
  target_link_libraries(${target} PUBLIC burnish_settings burnish_torch)
  target_precompile_headers(${target} REUSE_FROM burnish_core)
  burnish_compile_by_folder(${target})
endfunction()

add_subdirectory(src/burnish)
if(NOT BURNISH_SANITIZE)
  add_subdirectory(python/binding)
  include(cmake/install.cmake)
endif()

if(BURNISH_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  # The stand-in has the binary interface of CUDA 13.
  if(TARGET burnish_cuda_kernels AND TORCH_CUDA EQUAL 13)
    add_subdirectory(tests/cuda_runtime)
  endif()
  if(BURNISH_KIT_PYTHON_INCLUDE AND TARGET burnish_device_tests)
    add_subdirectory(tools/device_kit)
  endif()
  # Only so that clang-tidy knows its flags. The tests build it as another project would.
  add_executable(counting EXCLUDE_FROM_ALL examples/cpp/counting.cpp)
  target_link_libraries(counting PRIVATE burnish)
endif()
