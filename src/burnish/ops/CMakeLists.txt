file(GLOB ops_sources CONFIGURE_DEPENDS *.cpp)
add_library(burnish_ops STATIC ${ops_sources})
burnish_use_aten(burnish_ops)

add_subdirectory(cpu)
add_subdirectory(cuda)
