# What is installed beside the libraries, in <prefix>/burnish, which is also the wheel's package folder.

install(DIRECTORY recipes DESTINATION burnish)

# What the engine was compiled against. The package checks torch with it, and `burnish env` prints it.
if(TARGET burnish_cuda_kernels)
  get_target_property(architectures burnish_cuda_kernels CUDA_ARCHITECTURES)
  get_directory_property(nvcc DIRECTORY src/burnish/ops/cuda DEFINITION NVCC_RELEASE)
else()
  set(TORCH_CUDA "")
endif()
get_directory_property(rocksdb DIRECTORY src/burnish/sparse DEFINITION ROCKSDB_RELEASE)
file(CONFIGURE OUTPUT built_for.json CONTENT [[{
  "torch": "@TORCH_RELEASE@",
  "cuda": "@TORCH_CUDA@",
  "compiler": "@CMAKE_CXX_COMPILER_ID@ @CMAKE_CXX_COMPILER_VERSION@",
  "nvcc": "@nvcc@",
  "architectures": "@architectures@",
  "rocksdb": "@rocksdb@"
}
]])
install(FILES "${PROJECT_BINARY_DIR}/built_for.json" DESTINATION burnish)

# For find_package(burnish).
install(DIRECTORY src/burnish "${JSON_ROOT}/include/nlohmann" DESTINATION burnish/include
        FILES_MATCHING PATTERN "*.h" PATTERN "*.hpp")
include(CMakePackageConfigHelpers)
write_basic_package_version_file(burnishConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
if(SKBUILD_STATE STREQUAL "wheel")
  set(TORCH_ROOT "")  # It may be in a build's throwaway environment.
endif()
configure_file(cmake/burnishConfig.cmake.in burnishConfig.cmake @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/burnishConfig.cmake" "${PROJECT_BINARY_DIR}/burnishConfigVersion.cmake"
        DESTINATION burnish/cmake)
