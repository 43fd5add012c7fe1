cmake_minimum_required(VERSION 4.4)
project(slideaug_example LANGUAGES CXX)

find_package(slideaug CONFIG REQUIRED)

add_executable(example example.cc)
target_link_libraries(example PRIVATE slideaug::client)
