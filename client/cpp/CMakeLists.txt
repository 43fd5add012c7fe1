slideaug_add_library(client DIRECTORIES . PCH grpc PUBLIC slideaug_proto PRIVATE ${CMAKE_DL_LIBS})
add_library(slideaug::client ALIAS slideaug_client)
# The installed headers need only C++20.
target_compile_features(slideaug_client PUBLIC cxx_std_20)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME client)
set(installed_headers
  client/cpp/client.h client/cpp/prefetcher.h core/api/requests.h core/api/tile_grid.h core/api/view.h
  core/api/view_step.h core/base/array.h core/base/rgb_image.h core/base/whitening.h)
list(TRANSFORM installed_headers PREPEND "${PROJECT_SOURCE_DIR}/")
target_sources(slideaug_client PUBLIC FILE_SET HEADERS BASE_DIRS "${PROJECT_SOURCE_DIR}" FILES ${installed_headers})
install(TARGETS slideaug_base slideaug_api slideaug_messages slideaug_proto slideaug_client EXPORT slideaug
  FILE_SET HEADERS DESTINATION include/slideaug
  INCLUDES DESTINATION include/slideaug)
install(DIRECTORY "${PROJECT_BINARY_DIR}/generated/slideaug" DESTINATION include/slideaug
  FILES_MATCHING PATTERN *.h)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(slideaug-config-version.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT slideaug NAMESPACE slideaug:: FILE targets.cmake DESTINATION lib/cmake/slideaug)
install(FILES slideaug-config.cmake "${CMAKE_CURRENT_BINARY_DIR}/slideaug-config-version.cmake"
  DESTINATION lib/cmake/slideaug)
