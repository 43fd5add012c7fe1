# Defines the target `openslide`. OpenSlide 4.0.0 decodes some DICOM slides with wrong colours and
# conda-forge has no later release, so the library comes from the OpenSlide project's openslide-bin wheel.
# The programs load a private copy from lib/slideaug, in the build tree and after installation.

list(TRANSFORM CMAKE_PREFIX_PATH APPEND "/lib/python3.*/site-packages/openslide_bin" OUTPUT_VARIABLE wheel_patterns)
file(GLOB wheel_directories ${wheel_patterns})
find_file(OPENSLIDE_LIBRARY libopenslide.so.1 PATHS ${wheel_directories} NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
if(NOT OPENSLIDE_LIBRARY)
  message(FATAL_ERROR
    "The openslide-bin wheel is not installed in CMAKE_PREFIX_PATH (${CMAKE_PREFIX_PATH}). Install "
    "deploy/env/build-pip.txt there, or set OPENSLIDE_LIBRARY to a libopenslide.so.1 of 4.0.1 or newer.")
endif()

set(openslide_copy "${PROJECT_BINARY_DIR}/lib/slideaug/libopenslide.so.1")
configure_file("${OPENSLIDE_LIBRARY}" "${openslide_copy}" COPYONLY)
add_library(openslide SHARED IMPORTED)
set_target_properties(openslide PROPERTIES IMPORTED_LOCATION "${openslide_copy}")
install(PROGRAMS "${openslide_copy}" DESTINATION lib/slideaug COMPONENT programs)

# The wheel holds the licences of OpenSlide and of the libraries that it links statically.
cmake_path(GET OPENSLIDE_LIBRARY PARENT_PATH wheel_directory)
file(GLOB license_directories "${wheel_directory}-*.dist-info/licenses")
foreach(directory IN LISTS license_directories)
  install(DIRECTORY "${directory}/" DESTINATION share/slideaug/licenses/openslide-bin COMPONENT programs)
endforeach()
