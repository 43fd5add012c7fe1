#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

namespace slideaug {

class CallManager;
class Engine;
class RegionRegistry;

// The slideaug.v1.Augmentation service. The arguments must outlive it.
std::unique_ptr<grpc::Service> CreateAugmentationService(Engine& engine, CallManager& call_manager,
                                                         RegionRegistry& regions);

// The service's name in the gRPC health protocol.
const char* GetAugmentationServiceName();

}  // namespace slideaug
