add_executable(slideaug_echo echo.cc)
target_link_libraries(slideaug_echo PRIVATE slideaug_wire nlohmann_json::nlohmann_json)
