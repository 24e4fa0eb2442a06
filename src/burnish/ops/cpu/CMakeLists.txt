file(GLOB cpu_sources CONFIGURE_DEPENDS *.cpp)
target_sources(burnish_ops PRIVATE ${cpu_sources})

# The one kernel source, built for an instruction set whose vectors hold `lanes` floats.
function(burnish_cpu_kernels level lanes)
  add_library(burnish_${level} OBJECT kernels/table.cpp)
  target_link_libraries(burnish_${level} PRIVATE burnish_settings)
  target_compile_definitions(burnish_${level} PRIVATE BURNISH_LEVEL=${level} BURNISH_TABLE=${level}_kernels
                                                      BURNISH_LANES=${lanes})
  # Optimised in every build type: what it takes from shared headers must be inlined, not merged by the linker.
  target_compile_options(burnish_${level} PRIVATE -O3 -ffp-contract=fast -fno-math-errno -fopenmp-simd ${ARGN})
  target_sources(burnish_ops PRIVATE $<TARGET_OBJECTS:burnish_${level}>)
endfunction()

burnish_cpu_kernels(portable 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx512 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma)
  burnish_cpu_kernels(avx2 8 -mavx2 -mfma)
  burnish_cpu_kernels(avx512 16 ${avx512})
  burnish_cpu_kernels(avx512_bfloat16 16 ${avx512} -mavx512bf16)
endif()
