# cmake -S examples/cpp -B build/example -D CMAKE_PREFIX_PATH=PREFIX && cmake --build build/example
cmake_minimum_required(VERSION 3.25)
project(counting LANGUAGES CXX)

find_package(burnish REQUIRED)
add_executable(counting counting.cpp)
target_link_libraries(counting PRIVATE burnish::burnish)
