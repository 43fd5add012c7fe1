#include "server/service.h"

#include "server/stream_reactor.h"
#include "server/whitening_page.h"
#include "slideaug/v1/augmentation.grpc.pb.h"

namespace slideaug {
namespace {

grpc::ServerUnaryReactor* FinishUnaryCall(const absl::Status& status,
                                          grpc::CallbackServerContext& context) {
  grpc::ServerUnaryReactor* reactor = context.DefaultReactor();
  reactor->Finish(ConvertToGrpcStatus(status, context));
  return reactor;
}

class AugmentationService final : public v1::Augmentation::CallbackService {
 public:
  AugmentationService(Engine& engine, CallManager& call_manager, RegionRegistry& regions)
      : engine_(engine), call_manager_(call_manager), regions_(regions) {}

  StreamReactor<BagProtocol>* AugmentBag(grpc::CallbackServerContext* context) override {
    return StreamReactor<BagProtocol>::Start(engine_, call_manager_, regions_, *context);
  }

  StreamReactor<TileProtocol>* StylizeTile(grpc::CallbackServerContext* context) override {
    return StreamReactor<TileProtocol>::Start(engine_, call_manager_, regions_, *context);
  }

  StreamReactor<EmbedProtocol>* EmbedSlide(grpc::CallbackServerContext* context) override {
    return StreamReactor<EmbedProtocol>::Start(engine_, call_manager_, regions_, *context);
  }

  grpc::ServerUnaryReactor* ListModels(grpc::CallbackServerContext* context,
                                       const v1::ListModelsRequest* /*request*/,
                                       v1::ListModelsResponse* response) override {
    const absl::Status status = call_manager_.AdmitCall(*context);
    if (status.ok()) {
      for (const auto& [name, model] : engine_.registry().models()) {
        const ModelInfo& info = model->GetInfo();
        v1::ModelInfo& message = *response->add_models() = ToProto(info);
        message.mutable_training_bags()->Add(info.training_bags.begin(), info.training_bags.end());
      }
    }
    return FinishUnaryCall(status, *context);
  }

  grpc::ServerUnaryReactor* GetWhitening(grpc::CallbackServerContext* context,
                                         const v1::GetWhiteningRequest* request,
                                         v1::GetWhiteningResponse* response) override {
    absl::Status status = call_manager_.AdmitCall(*context);
    if (status.ok()) status = FillWhiteningPage(engine_, *request, *response);
    return FinishUnaryCall(status, *context);
  }

  // Every client probes with this call, so it does not count against the rate limit.
  grpc::ServerUnaryReactor* ReserveRegion(grpc::CallbackServerContext* context,
                                          const v1::ReserveRegionRequest* request,
                                          v1::ReserveRegionResponse* response) override {
    const auto reserve_region = [&]() -> absl::Status {
      ABSL_RETURN_IF_ERROR(AuthenticateCall(call_manager_.security(), *context));
      ABSL_ASSIGN_OR_RETURN(*response, regions_.ReserveRegion(*request, GetRegionOwner(*context)));
      return absl::OkStatus();
    };
    return FinishUnaryCall(ConvertExceptionsToStatus(absl::StatusCode::kInternal, reserve_region),
                           *context);
  }

 private:
  Engine& engine_;
  CallManager& call_manager_;
  RegionRegistry& regions_;
};

}  // namespace

std::unique_ptr<grpc::Service> CreateAugmentationService(Engine& engine, CallManager& call_manager,
                                                         RegionRegistry& regions) {
  return std::make_unique<AugmentationService>(engine, call_manager, regions);
}

const char* GetAugmentationServiceName() { return v1::Augmentation::service_full_name(); }

}  // namespace slideaug
