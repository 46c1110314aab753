# Sets `result` to what is compiled for the C++ files given: about `count` units that include them,
# or the files themselves where a compiler cache does better, or there is no Python to group them.
function(smalti_units result count)
  set(units ${ARGN})
  if(Python_Interpreter_FOUND AND NOT SMALTI_DEVELOP)
    set(script ${PROJECT_SOURCE_DIR}/cmake/group_sources.py)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${script} ${ARGN})
    execute_process(COMMAND ${Python_EXECUTABLE} ${script} ${PROJECT_SOURCE_DIR}
                            ${PROJECT_BINARY_DIR}/units/${result} ${count} ${ARGN}
                    OUTPUT_VARIABLE units COMMAND_ERROR_IS_FATAL ANY)
    set_source_files_properties(${units} PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}
                                COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  endif()
  set(${result} ${units} PARENT_SCOPE)
endfunction()
