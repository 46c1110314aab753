# Makes text files part of the library. `#include "embedded/<name>.inc"` gives one
# `{"path from the folder", "text"},` for each file that matches one of the patterns.
function(smalti_embed_from name folder)
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/${folder}/)
  file(GLOB files CONFIGURE_DEPENDS ${ARGN})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
  set(entries "")
  foreach(path IN LISTS files)
    file(READ ${path} text)
    cmake_path(RELATIVE_PATH path BASE_DIRECTORY ${PROJECT_SOURCE_DIR}/${folder})
    string(APPEND entries "{\"${path}\", R\"embedded(${text})embedded\"},\n")
  endforeach()
  set(output ${PROJECT_BINARY_DIR}/generated/embedded/${name}.inc)
  file(WRITE ${output}.new "${entries}")
  file(COPY_FILE ${output}.new ${output} ONLY_IF_DIFFERENT)
endfunction()

# The same for one pattern, with each file under its bare name.
function(smalti_embed name pattern)
  cmake_path(GET pattern PARENT_PATH folder)
  cmake_path(GET pattern FILENAME files)
  smalti_embed_from(${name} ${folder} ${files})
endfunction()
