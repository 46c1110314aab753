cmake_minimum_required(VERSION 3.22)
project(smalti_example LANGUAGES CXX)

find_package(smalti 0.1 REQUIRED)
add_executable(gemm gemm.cpp)
target_link_libraries(gemm PRIVATE smalti::smalti)
