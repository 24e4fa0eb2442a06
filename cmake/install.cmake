# What is installed beside the libraries, in <prefix>/burnish, which is also the wheel's package folder.

install(DIRECTORY recipes DESTINATION burnish)

# The torch that the engine was compiled against, which the package compares with the one that it finds.
if(NOT TARGET burnish_cuda_kernels)
  set(TORCH_CUDA "")
endif()
file(CONFIGURE OUTPUT built_for.json CONTENT [[{"torch": "@TORCH_RELEASE@", "cuda": "@TORCH_CUDA@"}]])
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
