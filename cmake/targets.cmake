# slideaug_find_sources(variable directory...) lists the *.cc files in and below the directories. The build
# reconfigures itself when a file is added or removed.
function(slideaug_find_sources variable)
  list(TRANSFORM ARGN APPEND "/*.cc" OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()

# slideaug_add_library(name DIRECTORIES ... [EXCLUDE regex...] PCH name [PUBLIC ...] [PRIVATE ...]) defines
# the static library slideaug_<name> from the sources of DIRECTORIES whose paths match no EXCLUDE pattern.
function(slideaug_add_library name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "PCH" "DIRECTORIES;EXCLUDE;PUBLIC;PRIVATE")
  slideaug_find_sources(sources ${ARG_DIRECTORIES})
  foreach(pattern IN LISTS ARG_EXCLUDE)
    list(FILTER sources EXCLUDE REGEX "${pattern}")
  endforeach()
  add_library(slideaug_${name} STATIC ${sources})
  set_target_properties(slideaug_${name} PROPERTIES EXPORT_NAME ${name})
  target_include_directories(slideaug_${name} PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>")
  target_link_libraries(slideaug_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
  slideaug_use_precompiled_header(slideaug_${name} ${ARG_PCH})
endfunction()
