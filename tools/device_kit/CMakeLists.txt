# The compiled parts of the device kit. Only the binding depends on the version of Python, so it is compiled again
# with the headers of the kit's Python, and linked with the same engine.
set(kit_libraries burnish burnish_device_tests)
foreach(module _engine _sparse)
  get_target_property(folder ${module} SOURCE_DIR)
  get_target_property(sources ${module} SOURCES)
  list(TRANSFORM sources PREPEND "${folder}/" REGEX "^[^/]")
  add_library(kit${module} MODULE EXCLUDE_FROM_ALL ${sources})
  target_include_directories(kit${module} SYSTEM PRIVATE "${BURNISH_KIT_PYTHON_INCLUDE}")
  target_link_libraries(kit${module} PRIVATE burnish torch_python)
  target_compile_options(kit${module} PRIVATE -O1)
  set_target_properties(kit${module} PROPERTIES PREFIX "" OUTPUT_NAME ${module}
                        SUFFIX ".cpython-312-${CMAKE_SYSTEM_PROCESSOR}-linux-gnu.so" CXX_VISIBILITY_PRESET hidden
                        UNITY_BUILD ${BURNISH_UNITY} UNITY_BUILD_BATCH_SIZE 0 INSTALL_RPATH "$ORIGIN")
  list(APPEND kit_libraries kit${module})
endforeach()
target_link_libraries(kit_sparse PRIVATE burnish_sparse)
set_target_properties(burnish_device_tests PROPERTIES INSTALL_RPATH "$ORIGIN")
add_custom_target(device_kit DEPENDS ${kit_libraries})

set(only_in_kit COMPONENT device_kit EXCLUDE_FROM_ALL)
install(TARGETS ${kit_libraries} LIBRARY DESTINATION python/burnish ${only_in_kit})
install(FILES "${PROJECT_BINARY_DIR}/built_for.json" DESTINATION python/burnish ${only_in_kit})
install(DIRECTORY "${PROJECT_SOURCE_DIR}/recipes" DESTINATION python/burnish ${only_in_kit})

# RocksDB and its compression libraries. The excluded ones come with torch or with any Linux.
install(TARGETS burnish_sparse RUNTIME_DEPENDENCY_SET disk_tier LIBRARY DESTINATION python/burnish ${only_in_kit})
install(RUNTIME_DEPENDENCY_SET disk_tier
        PRE_EXCLUDE_REGEXES "^ld-" "^lib(burnish|torch|c10|cudart|gomp|c|m|dl|rt|pthread|stdc..|gcc_s|z)[._]"
        LIBRARY DESTINATION lib ${only_in_kit})
