# The other programs' test bodies, linked with the libraries that users get, to run on a GPU. They are a shared
# library so that Python can call `main` too, which the stand-in CUDA runtime needs in order to compute values.
add_library(burnish_device_tests SHARED main.cpp ../sparse/operators_test.cpp ../cuda/host/block.cpp
            $<TARGET_OBJECTS:ops_tests> $<TARGET_OBJECTS:burnish_cuda_tests> $<TARGET_OBJECTS:engine_tests>)
target_precompile_headers(burnish_device_tests REUSE_FROM burnish_core)
set_source_files_properties(../cuda/host/block.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
# The precompiled header was built without this library's export macro.
set_target_properties(burnish_device_tests PROPERTIES DEFINE_SYMBOL "")
target_include_directories(burnish_device_tests PRIVATE "${PROJECT_SOURCE_DIR}/tests/cpp")
target_link_libraries(burnish_device_tests PRIVATE burnish_sparse GTest::gtest)

file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_executable(device_tests "${CMAKE_CURRENT_BINARY_DIR}/empty.cpp")
target_link_libraries(device_tests PRIVATE burnish_device_tests)
