option(BURNISH_ROCKSDB "Build the tables' disk tier if RocksDB is installed" ON)

file(GLOB sparse_sources CONFIGURE_DEPENDS *.cpp clicks/*.cpp)
add_library(burnish_sparse_tables OBJECT ${sparse_sources})
burnish_use_aten(burnish_sparse_tables)
set_source_files_properties(cpu.cpp PROPERTIES COMPILE_OPTIONS -O3)

file(GLOB store_sources CONFIGURE_DEPENDS store/*.cpp)
add_library(burnish_sparse_store OBJECT ${store_sources})
target_link_libraries(burnish_sparse_store PRIVATE burnish_settings burnish_torch)

# A program links one of these two, which define store/disk.h.
add_library(burnish_sparse_no_disk OBJECT store/no_disk/no_disk.cpp)
target_link_libraries(burnish_sparse_no_disk PRIVATE burnish_settings burnish_torch)
if(BURNISH_ROCKSDB)
  # So that the build after an install finds it.
  file(GLOB watched CONFIGURE_DEPENDS /usr/include/rocksdb/db.h)
  find_path(ROCKSDB_INCLUDE rocksdb/db.h)
  find_library(ROCKSDB_LIBRARY rocksdb)
  if(ROCKSDB_INCLUDE)
    file(READ "${ROCKSDB_INCLUDE}/rocksdb/version.h" rocksdb_version)
  endif()
endif()
if(ROCKSDB_LIBRARY AND rocksdb_version MATCHES "ROCKSDB_MAJOR ([7-9]|[0-9][0-9])\n#define ROCKSDB_MINOR ([0-9]+)")
  set(ROCKSDB_RELEASE "${CMAKE_MATCH_1}.${CMAKE_MATCH_2}")
  message(STATUS "Burnish: the disk tier uses ${ROCKSDB_LIBRARY}")
  add_library(burnish_sparse_disk OBJECT store/rocksdb/rocksdb_disk.cpp)
  target_include_directories(burnish_sparse_disk SYSTEM PRIVATE "${ROCKSDB_INCLUDE}")
  target_link_libraries(burnish_sparse_disk PRIVATE burnish_settings burnish_torch PUBLIC "${ROCKSDB_LIBRARY}")
else()
  message(STATUS "Burnish: no disk tier for tables, since BURNISH_ROCKSDB is off or RocksDB 7 or later was not found")
  add_library(burnish_sparse_disk ALIAS burnish_sparse_no_disk)
endif()

# burnish_sparse_device defines cuda/launch.h. The tests link their own.
if(TARGET burnish_cuda_kernels)
  add_subdirectory(cuda/device)
else()
  add_library(burnish_sparse_device OBJECT cuda/no_device/no_device.cpp)
  target_link_libraries(burnish_sparse_device PRIVATE burnish_settings burnish_torch)
endif()

# Apart from the engine, so that language models need no RocksDB.
add_library(burnish_sparse SHARED)
target_link_libraries(burnish_sparse PRIVATE burnish_sparse_tables burnish_sparse_store burnish_sparse_disk
                                             burnish_sparse_device PUBLIC burnish)
set_target_properties(burnish_sparse PROPERTIES INSTALL_RPATH "$ORIGIN;${TORCH_RPATH}")
install(TARGETS burnish_sparse LIBRARY DESTINATION burnish)
