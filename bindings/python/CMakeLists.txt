# Builds lib/slideaug/slideaug_native.abi3.so, the extension behind slideaug.Engine, for Python 3.10 and later.

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
find_package(nanobind 3.1 CONFIG REQUIRED HINTS "${Python_SITEARCH}/nanobind/cmake" NO_CMAKE_FIND_ROOT_PATH)

slideaug_find_sources(sources .)
# With its backend linked in, nanobind requires Python 3.12. The nanobind-backend package provides it instead.
nanobind_add_module(slideaug_native BACKEND_MODULE nanobind_backend NB_DOMAIN slideaug NB_SUPPRESS_WARNINGS
  PROTECT_STACK ${sources})
target_link_libraries(slideaug_native PRIVATE slideaug_engine slideaug_messages)
target_link_options(slideaug_native PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")

# The programs' search paths are relative to bin/.
set(search_paths ${CMAKE_INSTALL_RPATH})
list(TRANSFORM search_paths REPLACE "^\\$ORIGIN/" "$ORIGIN/../")
set(output_directory "${PROJECT_BINARY_DIR}/lib/slideaug")
set_target_properties(slideaug_native PROPERTIES
  INSTALL_RPATH "${search_paths}" LIBRARY_OUTPUT_DIRECTORY "${output_directory}" LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")

# LibTorch has no stable ABI, so Python compares these versions with its own before it loads the extension.
file(STRINGS "${TORCH_INCLUDE_DIR}/torch/headeronly/version.h" torch_version REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
list(TRANSFORM torch_version REPLACE "^.* " "")
list(JOIN torch_version "." torch_version)
file(CONFIGURE OUTPUT "${output_directory}/slideaug_native.json"
  CONTENT "{\"slideaug\": \"${PROJECT_VERSION}\", \"torch\": \"${torch_version}\"}\n")

install(TARGETS slideaug_native DESTINATION lib/slideaug COMPONENT programs)
install(FILES "${output_directory}/slideaug_native.json" DESTINATION lib/slideaug COMPONENT programs)
