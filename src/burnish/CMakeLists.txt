file(GLOB core_sources CONFIGURE_DEPENDS core/*.cpp)
add_library(burnish_core OBJECT ${core_sources})
target_link_libraries(burnish_core PUBLIC burnish_settings burnish_torch)
target_precompile_headers(burnish_core PRIVATE <ATen/ATen.h> <ATen/Parallel.h> <fmt/format.h> <fmt/ranges.h>
                          <nlohmann/json.hpp> <filesystem>)
burnish_compile_by_folder(burnish_core)

add_subdirectory(ops)

file(GLOB engine_sources CONFIGURE_DEPENDS model/*.cpp model/families/*.cpp
     parallel/*.cpp program/*.cpp rollout/*.cpp train/*.cpp algo/*.cpp)
add_library(burnish_layers OBJECT ${engine_sources})
burnish_use_aten(burnish_layers)

add_library(burnish SHARED)
target_link_libraries(burnish PRIVATE burnish_core burnish_layers burnish_ops burnish_cuda_device
                              PUBLIC burnish_settings burnish_torch)
set_target_properties(burnish PROPERTIES INSTALL_RPATH "${TORCH_RPATH}")
install(TARGETS burnish LIBRARY DESTINATION burnish)

add_subdirectory(sparse)
