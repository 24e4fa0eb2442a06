# `make fuzz` builds the fuzzer, with clang. This only keeps its source compiling.
add_library(burnish_fuzz_target OBJECT parsers.cpp)
burnish_use_aten(burnish_fuzz_target)
