slideaug_add_library(server DIRECTORIES . PCH grpc
  PUBLIC slideaug_engine slideaug_proto prometheus-cpp::pull
  PRIVATE gRPC::grpc++_reflection nlohmann_json::nlohmann_json OpenSSL::SSL re2::re2)
