burnish_test(engine_tests burnish)

add_subdirectory(cuda_on_host)
