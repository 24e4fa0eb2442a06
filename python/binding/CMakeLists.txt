file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
Python_add_library(_engine MODULE WITH_SOABI ${binding_sources})
target_link_libraries(_engine PRIVATE burnish torch_python)
burnish_compile_by_folder(_engine)
target_compile_options(_engine PRIVATE -O1)
set_target_properties(_engine PROPERTIES CXX_VISIBILITY_PRESET hidden INSTALL_RPATH "$ORIGIN;$ORIGIN/../torch/lib")
install(TARGETS _engine LIBRARY DESTINATION burnish)

add_subdirectory(sparse)
