burnish_test(ops_tests burnish_ops burnish_core burnish_cuda_device)

# The kernels follow ATen's choice of instruction set, so lowering that runs their other builds.
set(lower_levels default)
if(TARGET burnish_avx2)
  list(APPEND lower_levels avx2)
endif()
foreach(level IN LISTS lower_levels)
  add_test(NAME ops_tests_${level} COMMAND ops_tests)
  set_tests_properties(ops_tests_${level} PROPERTIES ENVIRONMENT ATEN_CPU_CAPABILITY=${level})
endforeach()
