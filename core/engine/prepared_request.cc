#include "core/engine/prepared_request.h"

#include "absl/functional/overload.h"
#include "core/base/random.h"
#include "core/base/status.h"
#include "core/models/views/view_task.h"

namespace slideaug {
namespace {

// Returns null for a view that needs no model.
absl::StatusOr<const Model*> FindRequestModel(const RequestOptions& request,
                                              decltype(RequestContext::find_model) find_model) {
  return std::visit(absl::Overload{
                        [&](const BagRequest& bag) {
                          return find_model(bag.options.model, ModelKind::kDenoiser);
                        },
                        [&](const TileOptions& tiles) -> absl::StatusOr<const Model*> {
                          if (!tiles.view.HasStyle()) return nullptr;
                          return find_model(tiles.model, ModelKind::kStyle);
                        },
                        [&](const EmbedOptions& embedding) {
                          return find_model(embedding.encoder, ModelKind::kEncoder);
                        },
                    },
                    request);
}

std::vector<View> ListTileViews(const RequestOptions& request) {
  if (const auto* tiles = std::get_if<TileOptions>(&request)) return {tiles->view};
  if (const auto* embedding = std::get_if<EmbedOptions>(&request)) return embedding->views;
  return {};
}

std::string DescribeLocation(std::optional<int> device_index) {
  return device_index ? absl::StrCat("the memory of GPU ", *device_index) : "host memory";
}

}  // namespace

absl::StatusOr<PreparedRequest> PrepareRequest(RequestOptions request, MemoryBudget& budget,
                                               decltype(RequestContext::find_model) find_model) {
  PreparedRequest prepared;
  SessionInfo& info = prepared.info;
  const Randomness& randomness = GetRandomness(request);
  info.seed = randomness.seed.value();
  info.tile_views = ListTileViews(request);
  const bool is_index_only =
      !std::holds_alternative<BagRequest>(request) && randomness.key == kIndexOnlyTileKey;
  const std::string_view key = is_index_only ? std::string_view() : randomness.key;
  const RequestContext context{DeriveRandomKey(info.seed, key, randomness.epoch), budget,
                               find_model};

  ABSL_ASSIGN_OR_RETURN(prepared.model, FindRequestModel(request, find_model));
  if (prepared.model != nullptr) {
    info.model = &prepared.model->GetInfo();
    ABSL_ASSIGN_OR_RETURN(prepared.task_factory,
                          prepared.model->CreateTaskFactory(std::move(request), context));
  } else {
    auto& options = std::get<TileOptions>(request);
    info.model = &GetViewInfo(options.view);
    ABSL_ASSIGN_OR_RETURN(prepared.task_factory,
                          CreateViewTaskFactory(std::move(options), context));
  }
  prepared.task_factory->FillSessionInfo(info);
  return prepared;
}

Randomness& GetRandomness(RequestOptions& request) {
  if (auto* bag = std::get_if<BagRequest>(&request)) return bag->options.randomness;
  if (auto* tiles = std::get_if<TileOptions>(&request)) return tiles->randomness;
  return std::get<EmbedOptions>(request).tiles.randomness;
}

void RunHostStage(Task& task, absl::Status (Task::*stage)()) {
  if (!task.result.status.ok()) return;
  task.result.status =
      ConvertExceptionsToStatus(absl::StatusCode::kInternal, [&] { return (task.*stage)(); });
}

void RunDeviceStage(const Model& model, std::span<Task* const> tasks, DeviceExecutor& executor) {
  const absl::Status status = ConvertExceptionsToStatus(absl::StatusCode::kInternal, [&] {
    model.RunBatch(tasks, executor);
    return absl::OkStatus();
  });
  for (Task* task : tasks) task->result.status.Update(status);
}

absl::Status ValidateChunkLocation(const Chunk& chunk, std::optional<int> device_index) {
  using Locations = std::array<std::optional<int>, 2>;
  const auto locate = [](const Buffer& buffer) {
    return buffer.is_on_device() ? std::optional(buffer.device_index()) : std::nullopt;
  };
  const auto locate_buffers = absl::Overload{
      [](const TileChunk& /*tile*/) { return Locations(); },
      [&](const auto& other) { return Locations{locate(other.input), locate(other.output)}; }};
  for (const std::optional<int> location : std::visit(locate_buffers, chunk)) {
    if (location == device_index) continue;
    return MakeInvalidArgumentError("the chunks of this request must be in ",
                                    DescribeLocation(device_index), "; got a chunk in ",
                                    DescribeLocation(location));
  }
  return absl::OkStatus();
}

}  // namespace slideaug
