# `make fuzz-slots` builds the fuzzer, with clang. This only keeps its source compiling.
add_library(burnish_slot_fuzz_target OBJECT slots.cpp)
target_link_libraries(burnish_slot_fuzz_target PRIVATE burnish_settings burnish_torch)
