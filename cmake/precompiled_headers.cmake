# Parsing third-party headers is over half of the compile time of a typical source. Each slideaug_pch_<name>
# target precompiles one set of them. No set has a project header, so editing the project never rebuilds one.

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
  # Lets ccache cache sources that use a precompiled header.
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fpch-preprocess>)
endif()

set(common_headers
  <algorithm> <cmath> <filesystem> <fstream> <functional> <map> <memory> <optional> <random> <ranges>
  <set> <span> <string> <thread> <variant> <vector>
  <absl/status/status_macros.h> <absl/status/statusor.h> <absl/strings/str_cat.h>
  <absl/strings/str_format.h> <absl/strings/str_join.h> <absl/strings/str_split.h>
  <absl/synchronization/mutex.h> <absl/time/clock.h>)
set(grpc_headers <google/protobuf/generated_message_reflection.h> <google/protobuf/message.h> <grpcpp/grpcpp.h>)
set(torch_headers <ATen/TensorOperators.h> <ATen/core/Tensor.h>)

# slideaug_add_precompiled_header(name HEADERS ... [LIBRARIES ...]) defines slideaug_pch_<name>.
function(slideaug_add_precompiled_header name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" "HEADERS;LIBRARIES")
  # CMake precompiles headers only for a target that has a source.
  file(CONFIGURE OUTPUT empty.cc CONTENT "")
  add_library(slideaug_pch_${name} OBJECT EXCLUDE_FROM_ALL "${CMAKE_CURRENT_BINARY_DIR}/empty.cc")
  target_precompile_headers(slideaug_pch_${name} PRIVATE ${common_headers} ${ARG_HEADERS})
  target_link_libraries(slideaug_pch_${name} PRIVATE absl::status ${ARG_LIBRARIES})
endfunction()

# slideaug_use_precompiled_header(target name) compiles the target's sources with slideaug_pch_<name>.
function(slideaug_use_precompiled_header target name)
  if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
    target_precompile_headers(${target} REUSE_FROM slideaug_pch_${name})
  endif()
endfunction()

slideaug_add_precompiled_header(common)
slideaug_add_precompiled_header(grpc HEADERS ${grpc_headers} LIBRARIES gRPC::grpc++ protobuf::libprotobuf)
if(SLIDEAUG_PROGRAMS)
  slideaug_add_precompiled_header(torch HEADERS ${torch_headers} LIBRARIES libtorch)
endif()
