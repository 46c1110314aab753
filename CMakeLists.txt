cmake_minimum_required(VERSION 3.22)
project(smalti VERSION 0.1.0 LANGUAGES CXX)

option(SMALTI_TESTS "Build the C++ tests" OFF)
option(SMALTI_DEVELOP "Build quickly, and put the Python module in python/smalti" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)

file(GLOB_RECURSE smalti_sources CONFIGURE_DEPENDS src/*.cpp)
add_library(smalti STATIC ${smalti_sources})
target_include_directories(smalti PUBLIC src)
include(cmake/embed.cmake)
smalti_embed(machines machines/*.toml)
smalti_embed(cpu_prelude src/cpu/prelude/*.h)
target_include_directories(smalti PRIVATE ${PROJECT_BINARY_DIR}/generated)
target_compile_options(smalti PUBLIC -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(smalti PUBLIC Threads::Threads ${CMAKE_DL_LIBS}
                      $<IF:$<BOOL:${SMALTI_DEVELOP}>,fmt::fmt,fmt::fmt-header-only>)

if(SMALTI_TESTS)
  find_package(GTest REQUIRED)
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/*_test.cpp)
  add_executable(smalti_tests ${test_sources})
  target_include_directories(smalti_tests PRIVATE tests)
  target_link_libraries(smalti_tests PRIVATE smalti GTest::gtest_main)
endif()
