#include "cli/workloads.h"

#include <ATen/ops/from_blob.h>

#include <semaphore>

#include "core/io/bags/synthetic.h"
#include "core/io/images/codec.h"
#include "core/io/images/synthetic.h"
#include "core/runtime/device.h"
#include "core/runtime/tensors.h"
#include "server/server.h"

namespace slideaug {
namespace {

// Execution time does not depend on the values, so a sample of rows is repeated.
std::string GenerateRowBytes(const BagRequest& request) {
  const at::Tensor sample =
      ToTensor(GenerateSyntheticFeatures(std::min<int64_t>(request.rows, 1024), request.width, 0))
          .to(ToScalarType(request.dtype));
  const std::string_view sample_bytes(static_cast<const char*>(sample.data_ptr()), sample.nbytes());
  const size_t byte_count = request.rows * request.width * Info(request.dtype).size;
  std::string bytes;
  bytes.reserve(byte_count);
  while (bytes.size() < byte_count) bytes += sample_bytes.substr(0, byte_count - bytes.size());
  return bytes;
}

Workload CreateClientBagWorkload(const Client& client, const BagRequest& request) {
  const std::string input = GenerateRowBytes(request);
  return [=, output = input]() mutable -> absl::StatusOr<int64_t> {
    const BagView bag{request.dtype, request.rows, request.width, input.data()};
    ABSL_RETURN_IF_ERROR(client.AugmentBag(bag, output.data(), request.options).status());
    return request.rows;
  };
}

absl::StatusOr<Workload> CreateDeviceBagWorkload(const Client& client, const BagRequest& request) {
  ABSL_ASSIGN_OR_RETURN(const c10::Device device,
                        AnnotateStatus("--memory device", ResolveDevice("cuda")));
  std::string rows = GenerateRowBytes(request);
  const at::Tensor input = at::from_blob(rows.data(), {std::ssize(rows)}, at::kByte).to(device);
  return [=, output = input.clone()]() -> absl::StatusOr<int64_t> {
    const BagView bag{request.dtype, request.rows, request.width, input.data_ptr()};
    ABSL_RETURN_IF_ERROR(client.AugmentDeviceBag(bag, output.data_ptr(), request.options).status());
    return request.rows;
  };
}

// From host memory to host memory, without a transport. Each call's output is the next one's input.
absl::StatusOr<Workload> CreateEngineBagWorkload(Engine& engine, const BagRequest& request,
                                                 int64_t max_chunk_bytes) {
  const int64_t row_bytes = request.width * Info(request.dtype).size;
  const int64_t chunk_bytes = std::max<int64_t>(1, max_chunk_bytes / row_bytes) * row_bytes;
  ABSL_ASSIGN_OR_RETURN(const auto allocating_session, engine.OpenSession({request}, [] {}));
  const std::string rows = GenerateRowBytes(request);
  std::vector<Buffer> buffers;
  for (const auto chunk : std::as_bytes(std::span(rows)) | std::views::chunk(chunk_bytes)) {
    buffers.push_back(allocating_session->AllocateBuffer(chunk.size()));
    std::ranges::copy(chunk, buffers.back().GetBytes().begin());
  }
  return [&engine, request, buffers]() -> absl::StatusOr<int64_t> {
    const auto result_signal = std::make_shared<std::counting_semaphore<>>(0);
    ABSL_ASSIGN_OR_RETURN(
        const std::unique_ptr<Session> session,
        engine.OpenSession({request}, [result_signal] { result_signal->release(); }));
    for (size_t submitted_count = 0, result_count = 0; result_count < buffers.size();) {
      if (submitted_count < buffers.size() && session->HasCapacity()) {
        const Buffer& buffer = buffers[submitted_count++];
        ABSL_RETURN_IF_ERROR(session->SubmitChunk(RowChunk{buffer, buffer}));
        if (submitted_count == buffers.size()) {
          ABSL_RETURN_IF_ERROR(session->CloseInput());
        }
        continue;
      }
      ABSL_ASSIGN_OR_RETURN(const std::optional<ChunkResult> result, session->PollResult());
      if (!result) {
        result_signal->acquire();
        continue;
      }
      ABSL_RETURN_IF_ERROR(result->status);
      ++result_count;
    }
    return request.rows;
  };
}

absl::StatusOr<Workload> CreateTileWorkload(const Client& client, const std::string& model_name,
                                            const BenchArgs& args) {
  TileOptions options = args.tile_options;
  if (args.view_name.empty()) {
    options.model = model_name;
  } else {
    ABSL_ASSIGN_OR_RETURN(options.view, FindView(args.view_name));
  }
  if (options.view.HasStyle())
    options.styles = {Tile::Raw(GenerateSyntheticPainting({256, 256}, 0))};
  ABSL_ASSIGN_OR_RETURN(RgbImage image,
                        args.image_path.empty()
                            ? GenerateSyntheticTissue({args.tile_size, args.tile_size}, 0)
                            : ReadImage(args.image_path));
  return [client, options, tile_count = args.tile_count,
          tile = Tile::Raw(std::move(image))]() -> absl::StatusOr<int64_t> {
    std::vector<Tile> tiles(tile_count, tile);
    ABSL_RETURN_IF_ERROR(client.StylizeTiles(tiles, options).status());
    return tile_count;
  };
}

}  // namespace

absl::StatusOr<Workload> CreateWorkload(const Backend& backend, const v1::ModelInfo& model,
                                        const BenchArgs& args) {
  const std::string& address =
      backend.server ? backend.server->address() : args.backend.server_address;
  // Each workload has its own connections, as separate trainers would.
  const Client client = address.empty() ? backend.client : Client(address, args.backend.client);
  if (model.kind() == v1::MODEL_KIND_STYLE) return CreateTileWorkload(client, model.name(), args);

  ABSL_ASSIGN_OR_RETURN(const DType dtype, FindDType(&DTypeInfo::name, args.dtype_name));
  BagRequest request{args.bag_options, dtype, model.width(), args.row_count};
  request.options.model = model.name();
  request.options.skip_distribution_check = true;  // The rows are synthetic.
  if (args.memory_kind == "device") return CreateDeviceBagWorkload(client, request);
  if (args.transport != "engine") return CreateClientBagWorkload(client, request);
  return CreateEngineBagWorkload(backend.server->engine(), request,
                                 args.backend.client.chunk_bytes);
}

}  // namespace slideaug
