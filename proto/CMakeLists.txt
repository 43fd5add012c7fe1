# slideaug_messages has the messages and their conversions, without gRPC. slideaug_proto adds the service.

set(generated_directory "${PROJECT_BINARY_DIR}/generated")
file(MAKE_DIRECTORY "${generated_directory}")

file(GLOB_RECURSE proto_files CONFIGURE_DEPENDS *.proto)
protobuf_generate(PROTOS ${proto_files} IMPORT_DIRS . PROTOC_OUT_DIR "${generated_directory}"
  OUT_VAR message_sources)
protobuf_generate(PROTOS slideaug/v1/augmentation.proto IMPORT_DIRS . PROTOC_OUT_DIR "${generated_directory}"
  LANGUAGE grpc GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
  PLUGIN "protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>" OUT_VAR service_sources)
# Generates the headers without compiling anything, for the linter.
add_custom_target(slideaug_proto_sources DEPENDS ${message_sources} ${service_sources})

slideaug_add_library(messages DIRECTORIES . PCH grpc PUBLIC slideaug_api protobuf::libprotobuf)
target_include_directories(slideaug_messages SYSTEM PUBLIC "$<BUILD_INTERFACE:${generated_directory}>")
target_sources(slideaug_messages PRIVATE ${message_sources})
add_dependencies(slideaug_messages slideaug_proto_sources)

add_library(slideaug_proto STATIC ${service_sources})
set_target_properties(slideaug_proto PROPERTIES EXPORT_NAME proto)
target_link_libraries(slideaug_proto PUBLIC slideaug_messages gRPC::grpc++)
slideaug_use_precompiled_header(slideaug_proto grpc)
add_dependencies(slideaug_proto slideaug_proto_sources)
