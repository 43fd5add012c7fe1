slideaug_add_library(command_line DIRECTORIES . PCH common
  PUBLIC slideaug_client CLI11::CLI11
  PRIVATE absl::log_initialize indicators::indicators)
target_compile_definitions(slideaug_command_line PUBLIC CLI11_COMPILE PRIVATE SLIDEAUG_VERSION="${PROJECT_VERSION}")
