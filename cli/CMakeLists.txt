# flags/command_line.h describes the three executables. The flags use only the option structs of the server and
# of training, so they do not link those layers.
slideaug_add_library(flags DIRECTORIES flags PCH grpc
  PUBLIC slideaug_command_line $<COMPILE_ONLY:slideaug_server>)

add_executable(slideaug launcher/launcher_main.cc)
target_link_libraries(slideaug PRIVATE slideaug_flags)

add_executable(slideaug-inspect launcher/inspect_main.cc inspect.cc)
target_link_libraries(slideaug-inspect PRIVATE slideaug_flags slideaug_io)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/inspect\\.cc$")
add_executable(slideaug-engine ${sources})
target_link_libraries(slideaug-engine PRIVATE
  slideaug_flags slideaug_server slideaug_training nlohmann_json::nlohmann_json re2::re2)

foreach(program slideaug slideaug-inspect slideaug-engine)
  slideaug_use_precompiled_header(${program} grpc)
endforeach()
foreach(program slideaug slideaug-inspect)
  target_link_options(${program} PRIVATE LINKER:--as-needed)
endforeach()

# libexec is at the depth of bin, so all executables have the same RPATH.
set_target_properties(slideaug-inspect slideaug-engine PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/libexec")
add_dependencies(slideaug slideaug-inspect slideaug-engine)
install(TARGETS slideaug-inspect slideaug-engine DESTINATION libexec COMPONENT programs)

# The program looks for the bundled model and style bank in ../share/slideaug, relative to its executable.
foreach(bundled_file strap.safetensors paintings.styles)
  configure_file(../models/${bundled_file} "${PROJECT_BINARY_DIR}/share/slideaug/${bundled_file}" COPYONLY)
  install(FILES ../models/${bundled_file} DESTINATION share/slideaug COMPONENT programs)
endforeach()
