slideaug_add_precompiled_header(tests
  HEADERS ${grpc_headers} ${torch_headers} <gmock/gmock.h> <gtest/gtest.h>
  LIBRARIES gRPC::grpc++ GTest::gmock libtorch protobuf::libprotobuf)

slideaug_find_sources(sources client core proto server support)
add_executable(slideaug_tests ${sources})
target_link_libraries(slideaug_tests PRIVATE
  slideaug_server slideaug_trainer GTest::gmock_main nlohmann_json::nlohmann_json opencv_imgproc re2::re2)
slideaug_use_precompiled_header(slideaug_tests tests)
# Test bodies take longer to optimise than to run. The libraries under test keep their optimisation level.
foreach(target slideaug_pch_tests slideaug_tests)
  target_compile_options(${target} PRIVATE -O0)
endforeach()

# All cases run in one process, so that the small models that they share are trained once.
add_test(NAME slideaug_tests COMMAND slideaug_tests)
set_tests_properties(slideaug_tests PROPERTIES TIMEOUT 900)

# The stress tests preload this module into a server to inject allocation and device failures.
slideaug_find_sources(sources faults)
add_library(slideaug_faults MODULE ${sources})
target_link_libraries(slideaug_faults PRIVATE libtorch)

# Preloaded into a program to count the bytes that memcpy and memmove copy. It interposes those functions, so
# it has no sanitizer and no built-in replacements of them.
slideaug_find_sources(sources copy_counter)
add_library(slideaug_copy_counter MODULE ${sources})
target_compile_options(slideaug_copy_counter PRIVATE -fno-builtin -fno-sanitize=all)
target_link_options(slideaug_copy_counter PRIVATE -fno-sanitize=all)

set_target_properties(slideaug_copy_counter slideaug_faults PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

add_library(slideaug_tsan_annotations OBJECT sanitizers/tsan_annotations.cc)
target_link_libraries(slideaug_tsan_annotations PRIVATE absl::synchronization gRPC::grpc++)
if(SLIDEAUG_SANITIZE STREQUAL thread)
  foreach(program slideaug slideaug-engine slideaug-inspect slideaug-trainer slideaug_tests)
    target_link_libraries(${program} PRIVATE slideaug_tsan_annotations)
  endforeach()
endif()

# Only Clang has libFuzzer, so the other presets compile the entry point without linking it.
add_library(slideaug_fuzz_entry OBJECT fuzz/readers.cc)
target_link_libraries(slideaug_fuzz_entry PUBLIC slideaug_io)
slideaug_use_precompiled_header(slideaug_fuzz_entry common)
if(SLIDEAUG_SANITIZE MATCHES fuzzer)
  add_executable(slideaug_fuzz)
  target_link_libraries(slideaug_fuzz PRIVATE slideaug_fuzz_entry -fsanitize=fuzzer)
endif()

# Checks that the installed headers compile as C++20, and makes the linter cover the example.
add_library(slideaug_example OBJECT ../examples/cpp/example.cc)
target_link_libraries(slideaug_example PRIVATE slideaug::client)
set_target_properties(slideaug_example PROPERTIES CXX_STANDARD 20)
