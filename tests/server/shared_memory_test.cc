// Tests the same-host transport between the C++ client and the service. Host memory stands in for
// a GPU's, so everything runs except the CUDA calls. tests/python/stress has the invalid requests.

#include <grpcpp/grpcpp.h>

#include <atomic>
#include <cstring>
#include <limits>
#include <map>
#include <numeric>
#include <random>

#include "client/cpp/bag_calls.h"
#include "core/engine/engine.h"
#include "core/io/bags/synthetic.h"
#include "core/io/images/synthetic.h"
#include "server/call_manager.h"
#include "server/grpc_server.h"
#include "server/region_registry.h"
#include "server/service.h"
#include "tests/support/fixtures.h"
#include "tests/support/wait_until.h"

namespace slideaug {
namespace {

using absl::StatusCode;

// An IPC handle is an address in this process.
class FakeGpu final : public Gpu {
 public:
  explicit FakeGpu(std::string uuid, bool has_ipc = true)
      : uuid_(std::move(uuid)), has_ipc_(has_ipc) {}

  static absl::StatusOr<ExportedGpuMemory> AllocateMemory(int64_t byte_count) {
    const Buffer buffer = Buffer::Allocate(byte_count);
    return ExportedGpuMemory{buffer,
                             std::to_string(reinterpret_cast<uintptr_t>(buffer.GetBytes().data()))};
  }

  const std::string& GetUuid() const override { return uuid_; }

  absl::Status CopyBytes(void* destination, const void* source, int64_t byte_count) const override {
    std::memcpy(destination, source, byte_count);
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> ReadRowPrefixes(const void* rows, int64_t row_count,
                                              int64_t row_bytes,
                                              int64_t prefix_bytes) const override {
    std::string prefixes;
    for (int64_t index = 0; index < row_count; ++index)
      prefixes.append(static_cast<const char*>(rows) + index * row_bytes, prefix_bytes);
    return prefixes;
  }

  absl::StatusOr<Buffer> OpenIpcHandle(std::string_view handle, int64_t byte_count) const override {
    if (!has_ipc_) return absl::InternalError("injected error");
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    auto* address = reinterpret_cast<std::byte*>(std::stoull(std::string(handle)));
    return Buffer({address, static_cast<size_t>(byte_count)}, MemoryKind::kDevice, nullptr);
  }

 private:
  std::string uuid_;
  bool has_ipc_;
};

// The service on a loopback port, with one fake GPU.
struct Replica {
  explicit Replica(int64_t max_host_bytes = 1 << 28)
      : regions({.max_host_bytes = max_host_bytes,
                 .max_gpu_bytes = 1 << 30,
                 .gpus = {{.uuid = "gpu",
                           .allocate_memory = FakeGpu::AllocateMemory,
                           .pin_host_buffer = std::identity()}},
                 .on_size_change = [this](bool is_gpu, int64_t byte_count) {
                   (is_gpu ? gpu_bytes : host_bytes) += byte_count;
                   if (byte_count > 0) ++attach_count;
                 }}) {
    grpc::ServerBuilder builder;
    builder.RegisterService(service.get());
    grpc = RequireOk(StartGrpcServer(builder, "127.0.0.1:0", grpc::InsecureServerCredentials()));
  }

  absl::StatusOr<v1::ReserveRegionResponse> ReserveRegion(const std::string& owner = "owner") {
    v1::ReserveRegionRequest request;
    request.set_host_id(ReadHostId());
    request.set_byte_count(kRegionSizeMultiple);
    return regions.ReserveRegion(request, owner);
  }

  std::atomic<int64_t> host_bytes = 0;
  std::atomic<int64_t> gpu_bytes = 0;
  std::atomic<int> attach_count = 0;
  RegionRegistry regions;
  std::unique_ptr<Engine> engine = RequireOk(Engine::Create(
      {.model_paths = {GetTestDenoiserPath()}, .device = "cpu", .precision = "fp32"}));
  Metrics metrics;
  CallManager call_manager{{}, metrics};
  std::unique_ptr<grpc::Service> service =
      CreateAugmentationService(*engine, call_manager, regions);
  StartedGrpcServer grpc;
};

absl::StatusOr<std::unique_ptr<SharedRegion>> AttachRegion(
    const v1::ReserveRegionResponse& reservation) {
  return SharedRegion::Attach(reservation, kRegionSizeMultiple, /*gpu=*/nullptr,
                              absl::Now() + absl::Seconds(30));
}

// Augments `bag` in place, with the key that its contents determine.
absl::StatusOr<Array> AugmentBag(ConnectionPool& pool, Array bag, const Gpu* gpu = nullptr,
                                 double strength = 0.1) {
  ABSL_RETURN_IF_ERROR(
      AugmentBagInMemory(pool, {bag.dtype, bag.shape[0], bag.shape[1], bag.bytes.data()},
                         bag.bytes.data(), {.strength = strength, .randomness = {.seed = 1}}, gpu)
          .status());
  return bag;
}

class SharedMemoryTest : public testing::Test {
 protected:
  void ExpectGrpcResult(ConnectionPool& pool, const Gpu* gpu = nullptr) {
    EXPECT_LT(ComputeL2Distance(RequireOk(AugmentBag(pool, bag_, gpu)), expected_),
              1e-3 * ComputeL2Distance(bag_, expected_));
  }

  Replica replica_;
  ConnectionPool pool_{replica_.grpc.bound_address, {.connections = 1}};
  ConnectionPool grpc_pool_{replica_.grpc.bound_address, {.shared_memory = false}};
  const Array bag_ = GenerateSyntheticFeatures(500, kTestWidth, 1);
  const Array expected_ = RequireOk(AugmentBag(grpc_pool_, bag_));
};

TEST_F(SharedMemoryTest, ReusesOneRegionOfEachKindUntilTheClientIsDestroyed) {
  EXPECT_EQ(replica_.attach_count, 0);
  const FakeGpu gpu("gpu");
  {
    ConnectionPool pool(replica_.grpc.bound_address, {});
    for (int i = 0; i < 3; ++i) {
      ExpectGrpcResult(pool);
      ExpectGrpcResult(pool, &gpu);
    }
    EXPECT_EQ(replica_.attach_count, 2);
    EXPECT_EQ(replica_.host_bytes, RegionPool::kHostRegionBytes);
    EXPECT_EQ(replica_.gpu_bytes, RegionPool::kGpuRegionBytes);
  }
  EXPECT_TRUE(WaitUntil([&] { return replica_.host_bytes + replica_.gpu_bytes == 0; }));
}

TEST_F(SharedMemoryTest, BagLargerThanTheRegionKeepsEveryRow) {
  constexpr int64_t kRowCount = 100'003;
  std::vector<float> values(kRowCount * kTestWidth);
  std::iota(values.begin(), values.end(), 0.0F);
  const Array bag = FloatArray({kRowCount, kTestWidth}, values);
  EXPECT_TRUE(RequireOk(AugmentBag(pool_, bag, /*gpu=*/nullptr, /*strength=*/0)) == bag);
  EXPECT_EQ(replica_.host_bytes, RegionPool::kHostRegionBytes);
  EXPECT_GT(std::ssize(bag.bytes), 2 * replica_.host_bytes);
}

TEST_F(SharedMemoryTest, DeviceBagFallsBackToHostRegionAndToGrpc) {
  const FakeGpu other_gpu("other");
  ExpectGrpcResult(pool_, &other_gpu);
  EXPECT_EQ(replica_.host_bytes, RegionPool::kHostRegionBytes);
  EXPECT_EQ(replica_.attach_count, 1);

  const FakeGpu gpu_without_ipc("gpu", /*has_ipc=*/false);
  for (int i = 0; i < 3; ++i) ExpectGrpcResult(pool_, &gpu_without_ipc);
  EXPECT_EQ(replica_.attach_count, 2);
  EXPECT_TRUE(WaitUntil([&] { return replica_.gpu_bytes == 0; }));

  ExpectGrpcResult(grpc_pool_, &other_gpu);
}

TEST_F(SharedMemoryTest, DeviceBagHasTheKeyOfTheHostBag) {
  // The key of this many rows depends on only some of the columns.
  const Array bag = GenerateSyntheticFeatures(6000, kTestWidth, 1);
  const FakeGpu gpu("gpu");
  const Array expected = RequireOk(AugmentBag(pool_, bag, /*gpu=*/nullptr, /*strength=*/0.05));
  EXPECT_LT(ComputeL2Distance(RequireOk(AugmentBag(pool_, bag, &gpu, /*strength=*/0.05)), expected),
            1e-3 * ComputeL2Distance(bag, expected));
}

TEST_F(SharedMemoryTest, RegionOfAFailedCallIsNotReused) {
  Array invalid_bag = GenerateSyntheticFeatures(2000, kTestWidth, 2);
  invalid_bag.As<float>()[0] = std::numeric_limits<float>::quiet_NaN();
  for (int i = 1; i <= 3; ++i) {
    EXPECT_THAT(AugmentBag(pool_, invalid_bag).status(), HasInvalidArgumentError("row 0"));
    ExpectGrpcResult(pool_);
    EXPECT_EQ(replica_.attach_count, i + 1);
  }
  EXPECT_THAT(AugmentBag(pool_, bag_, /*gpu=*/nullptr, /*strength=*/2).status(),
              HasInvalidArgumentError("strength"));
  ExpectGrpcResult(pool_);
  EXPECT_EQ(replica_.attach_count, 4);  // The server rejected the header.
}

TEST_F(SharedMemoryTest, ReplicasBehindOneAddressFallBackToGrpc) {
  const Replica second_replica;
  ConnectionPool pool(
      "ipv4:" + replica_.grpc.bound_address + "," + second_replica.grpc.bound_address,
      {.connections = 1, .retry_for = absl::ZeroDuration()});
  EXPECT_TRUE(WaitUntil([&] {
    ExpectGrpcResult(pool);
    return replica_.host_bytes + second_replica.host_bytes == 0;
  }));
  for (int i = 0; i < 4; ++i) ExpectGrpcResult(pool);
  EXPECT_EQ(replica_.attach_count + second_replica.attach_count, 1);
}

TEST_F(SharedMemoryTest, TilesEqualThoseInMessages) {
  // More than the region holds, and among them one that travels in its message.
  std::vector<Tile> tiles(30, Tile::Raw(GenerateSyntheticTissue({256, 256}, 0)));
  tiles[3] = Tile::Raw(GenerateSyntheticTissue({40, 30}, 1));
  for (const int output_size : {0, 100}) {
    const auto stylize_tiles = [&](bool shared_memory) {
      const Client client(replica_.grpc.bound_address,
                          {.connections = 1, .shared_memory = shared_memory});
      std::vector<Tile> results = tiles;
      RequireOk(client.StylizeTiles(results, {.output_size = output_size,
                                              .randomness = {.seed = 1},
                                              .view = RequireOk(FindView("stain"))}));
      return results | std::views::transform([](const Tile& tile) {
               return RgbImage{tile.size, tile.bytes};
             }) |
             std::ranges::to<std::vector>();
    };
    EXPECT_TRUE(stylize_tiles(true) == stylize_tiles(false));
  }
  EXPECT_EQ(replica_.attach_count, 2);
}

TEST(RegionRegistryTest, MemoryOutlivesItsClientWhileATaskUsesIt) {
  Replica replica(4 * kRegionSizeMultiple);
  auto region = RequireOk(AttachRegion(RequireOk(replica.ReserveRegion())));
  const std::string id = region->id();
  *region->GetAddress(5) = std::byte{7};
  EXPECT_FALSE(replica.regions.FindRegion(id, "another owner"));
  std::optional<Buffer> memory = replica.regions.FindRegion(id, "owner");
  region.reset();
  EXPECT_TRUE(WaitUntil([&] { return !replica.regions.FindRegion(id, "owner"); }));
  EXPECT_EQ(memory.value().GetBytes()[5], std::byte{7});
  EXPECT_THAT(replica.ReserveRegion().status(),
              HasError(StatusCode::kResourceExhausted, "0 bytes"));
  memory.reset();
  EXPECT_TRUE(WaitUntil([&] { return replica.ReserveRegion().ok(); }));
}

TEST(SharedRegionTest, AttachesOnlyToTheServerThatMadeTheReservation) {
  Replica replica;
  v1::ReserveRegionResponse reservation = RequireOk(replica.ReserveRegion());
  reservation.set_proof(RequireOk(replica.ReserveRegion()).proof());
  const auto is_refused = HasError(StatusCode::kPermissionDenied, "not the server");
  EXPECT_THAT(AttachRegion(reservation).status(), is_refused);

  reservation = RequireOk(replica.ReserveRegion());
  RequireOk(AttachRegion(reservation));
  EXPECT_THAT(AttachRegion(reservation).status(), is_refused);  // The ticket is used.

  reservation.set_socket_name(reservation.socket_name().substr(1));
  EXPECT_THAT(AttachRegion(reservation).status(), HasInvalidArgumentError("socket_name"));
}

TEST(SharedRegionTest, RangesAreAlignedAndDisjoint) {
  Replica replica;
  const auto region = RequireOk(AttachRegion(RequireOk(replica.ReserveRegion())));
  std::mt19937_64 generator(0);
  std::map<int64_t, int64_t> end_by_offset;
  for (int i = 0; i < 5000; ++i) {
    const auto byte_count = static_cast<int64_t>(1 + generator() % (region->byte_count() >> i % 5));
    std::optional<int64_t> offset;
    while (!(offset = region->AllocateRange(byte_count)))
      ASSERT_EQ(end_by_offset.erase(region->FreeOldestRange().value().offset), 1);
    ASSERT_EQ(*offset % kRangeAlignment, 0);
    ASSERT_LE(*offset + byte_count, region->byte_count());
    for (const auto& [begin, end] : end_by_offset)
      ASSERT_TRUE(end <= *offset || *offset + byte_count <= begin);
    end_by_offset[*offset] = *offset + byte_count;
  }
}

}  // namespace
}  // namespace slideaug
