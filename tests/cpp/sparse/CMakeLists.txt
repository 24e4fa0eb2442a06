# The tables' own objects, with the host's emulation in place of a CUDA device.
burnish_test(sparse_tests burnish_sparse_tables burnish_sparse_store burnish_sparse_disk burnish)
target_sources(sparse_tests PRIVATE ../cuda/host/block.cpp)
set_source_files_properties(../cuda/host/block.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)

add_subdirectory(fuzz)
add_subdirectory(without_disk)
