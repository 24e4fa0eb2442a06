# A CUDA runtime, cuBLAS and NCCL to preload, under which torch's real CUDA host code runs with no GPU.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(cuda_stand_in SHARED ${sources} ../cpp/sparse/host_launch.cpp)
set_source_files_properties(../cpp/sparse/host_launch.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_target_properties(cuda_stand_in PROPERTIES UNITY_BUILD ${BURNISH_UNITY} UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(cuda_stand_in SYSTEM PRIVATE
                           "$<TARGET_PROPERTY:burnish_cuda_runtime,INTERFACE_INCLUDE_DIRECTORIES>")
target_link_libraries(cuda_stand_in PRIVATE burnish_kernels_on_host ${CMAKE_DL_LIBS})
# torch opens the driver by this name, and so finds the library that is already loaded.
set_target_properties(cuda_stand_in PROPERTIES NO_SONAME ON LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
target_link_options(cuda_stand_in PRIVATE "LINKER:-soname,libcuda.so.1" "LINKER:--no-undefined"
                    "LINKER:--version-script,${CMAKE_CURRENT_SOURCE_DIR}/exports.map")

# The CPU's versions of the ATen operators that only CUDA has.
add_library(cuda_only_operators MODULE operators/out_of_memory.cpp)
target_link_libraries(cuda_only_operators PRIVATE burnish_cuda_only_operators Python::Module)
