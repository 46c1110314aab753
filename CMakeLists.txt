cmake_minimum_required(VERSION 3.22)
project(smalti VERSION 0.1.0 LANGUAGES CXX)

option(SMALTI_TESTS "Build the C++ tests" OFF)
option(SMALTI_DEVELOP "Build quickly, and put the Python module in python/smalti" OFF)
set(SMALTI_SANITIZE "" CACHE STRING "Sanitizers to build with: address,undefined or thread")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(SMALTI_SANITIZE)
  add_compile_options(-fsanitize=${SMALTI_SANITIZE} -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${SMALTI_SANITIZE})
endif()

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

if(SKBUILD OR SMALTI_DEVELOP)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
               OPTIONAL_COMPONENTS Development.SABIModule)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
  nanobind_add_module(_core STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS ${binding_sources})
  target_compile_definitions(_core PRIVATE SMALTI_VERSION="${PROJECT_VERSION}")
  target_link_libraries(_core PRIVATE smalti)
  if(SMALTI_DEVELOP)
    set_target_properties(_core PROPERTIES
                          LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/smalti)
  endif()
  install(TARGETS _core LIBRARY DESTINATION smalti)
endif()
