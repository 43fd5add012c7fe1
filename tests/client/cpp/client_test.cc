// Tests the client against fake servers that fail or violate the protocol.

#include "client/cpp/client.h"

#include <grpcpp/server_builder.h>

#include <array>
#include <atomic>
#include <functional>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "core/base/retry.h"
#include "proto/convert.h"
#include "proto/transport.h"
#include "slideaug/v1/augmentation.grpc.pb.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

using absl::StatusCode;
using BagStream = grpc::ServerReaderWriter<v1::AugmentBagResponse, v1::AugmentBagRequest>;
using TileStream = grpc::ServerReaderWriter<v1::StylizeTileResponse, v1::StylizeTileRequest>;

// Listens on a loopback port. AugmentBag reads the entire request stream, sends Accepted and calls
// the handler. StylizeTile echoes each tile except `kFailingTileIndex`, which runs out of memory.
class FakeServer : public v1::Augmentation::Service {
 public:
  static constexpr uint64_t kFailingTileIndex = 1;
  using BagHandler =
      std::function<grpc::Status(const v1::BagHeader&, grpc::ServerContext&, BagStream&)>;

  explicit FakeServer(BagHandler handle_bag = nullptr) : handle_bag_(std::move(handle_bag)) {
    server_ = grpc::ServerBuilder()
                  .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port_)
                  .RegisterService(this)
                  .BuildAndStart();
  }

  Client CreateClient(const ClientOptions& options = {}) const {
    return Client(absl::StrCat("127.0.0.1:", port_), options);
  }

  std::shared_ptr<grpc::Channel> CreateChannel() const { return server_->InProcessChannel({}); }

  int tile_stream_count() const { return tile_stream_count_; }

  // Sets the model that later calls report.
  void SetModel(const std::string& name, const std::string& digest, int64_t style_count = 0) {
    const absl::MutexLock lock(mutex_);
    model_.set_name(name);
    model_.set_digest(digest);
    model_.set_styles(style_count);
  }

  grpc::Status ListModels(grpc::ServerContext* /*context*/,
                          const v1::ListModelsRequest* /*request*/,
                          v1::ListModelsResponse* response) override {
    *response->add_models() = GetModel();
    return grpc::Status::OK;
  }

  grpc::Status AugmentBag(grpc::ServerContext* context, BagStream* stream) override {
    v1::AugmentBagRequest header_request;
    stream->Read(&header_request);
    for (v1::AugmentBagRequest request; stream->Read(&request);) continue;
    v1::AugmentBagResponse response;
    *response.mutable_accepted()->mutable_model() = GetModel();
    stream->Write(response);
    return handle_bag_(header_request.header(), *context, *stream);
  }

  grpc::Status StylizeTile(grpc::ServerContext* /*context*/, TileStream* stream) override {
    ++tile_stream_count_;
    for (v1::StylizeTileRequest request; stream->Read(&request);) {
      v1::StylizeTileResponse response;
      if (request.has_header()) {
        response.mutable_accepted();
      } else {
        v1::StylizedTile& tile = *response.mutable_tile();
        tile.set_index(request.tile().index());
        if (tile.index() == kFailingTileIndex) {
          *tile.mutable_error() = ToTileError(MakeOverloadError("out of memory"));
        } else {
          *tile.mutable_image() = request.tile().image();
        }
      }
      stream->Write(response);
    }
    return grpc::Status::OK;
  }

 private:
  v1::ModelInfo GetModel() {
    const absl::MutexLock lock(mutex_);
    return model_;
  }

  const BagHandler handle_bag_;
  absl::Mutex mutex_;
  v1::ModelInfo model_ ABSL_GUARDED_BY(mutex_);
  std::atomic<int> tile_stream_count_ = 0;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;  // Declared last, so its handlers finish first.
};

grpc::Status WaitForCancellation(const v1::BagHeader& /*header*/, grpc::ServerContext& context,
                                 BagStream& /*stream*/) {
  while (!context.IsCancelled()) absl::SleepFor(absl::Milliseconds(5));
  return grpc::Status::CANCELLED;
}

// Each row is 4 bytes.
absl::Status AugmentTwoRows(const Client& client, const BagOptions& options = {}) {
  std::array<float, 2> rows = {1, 2};
  return client.AugmentBag({.rows = 2, .width = 1, .data = rows.data()}, rows.data(), options)
      .status();
}

struct ResponseChunk {
  int64_t first_row;
  size_t byte_count;
};

absl::Status AugmentWithResponses(const std::vector<ResponseChunk>& chunks) {
  FakeServer server([&](const auto& /*header*/, auto& /*context*/, BagStream& stream) {
    for (const ResponseChunk& chunk : chunks) {
      v1::AugmentBagResponse response;
      response.mutable_chunk()->set_first_row(chunk.first_row);
      response.mutable_chunk()->set_rows(std::string(chunk.byte_count, '\0'));
      stream.Write(response);
    }
    return grpc::Status::OK;
  });
  return AugmentTwoRows(server.CreateClient());
}

TEST(Client, RequiresEachRowExactlyOnceInOrder) {
  EXPECT_TRUE(AugmentWithResponses({{0, 4}, {1, 4}}).ok());
  EXPECT_THAT(AugmentWithResponses({{0, 4}, {0, 4}}),
              HasError(StatusCode::kDataLoss, "out of order: expected row 1; got row 0"));
  EXPECT_THAT(AugmentWithResponses({{0, 4}, {1, 8}}),
              HasError(StatusCode::kDataLoss, "out of order: expected at most 4 bytes; got 8"));
  EXPECT_THAT(AugmentWithResponses({{0, 4}, {1, 0}}),
              HasError(StatusCode::kDataLoss, "expected 2 rows; got 1"));
}

TEST(Client, EnforcesStallTimeoutAndDeadline) {
  FakeServer server(WaitForCancellation);
  EXPECT_THAT(AugmentTwoRows(server.CreateClient({.stall_timeout = absl::Milliseconds(200)})),
              HasError(StatusCode::kDeadlineExceeded, "no progress for 200ms"));
  EXPECT_THAT(AugmentTwoRows(server.CreateClient({.deadline = absl::Milliseconds(200)})),
              HasError(StatusCode::kDeadlineExceeded, "Deadline"));
}

TEST(Client, UnavailableErrorIncludesAddress) {
  const std::string address = "unix:" + (CreateTempDirectory() / "socket").string();
  const auto has_address = HasError(StatusCode::kUnavailable, "no response from server " + address);
  const Client client(address, {.retry_for = absl::Milliseconds(50)});
  EXPECT_THAT(AugmentTwoRows(client), has_address);
  EXPECT_THAT(client.ListModels().status(), has_address);
  EXPECT_THAT(client.StylizeTiles({}, {}).status(), has_address);
}

TEST(Client, ErrorInOnePartitionCancelsTheOthers) {
  static constexpr int64_t kRowCount = 2048;
  static constexpr int64_t kWidth = 1024;  // 8 MiB in total, which is four partitions.
  FakeServer server([](const v1::BagHeader& header, auto& context, auto& stream) {
    if (header.first_row() == kRowCount * 3 / 4)
      return grpc::Status(grpc::StatusCode::INVALID_ARGUMENT, "injected error");
    return WaitForCancellation(header, context, stream);
  });
  constexpr absl::Duration kDeadline = absl::Seconds(30);
  std::vector<float> rows(kRowCount * kWidth);
  const BagView bag{.rows = kRowCount, .width = kWidth, .data = rows.data()};
  const absl::Time start_time = absl::Now();
  EXPECT_THAT(server.CreateClient({.deadline = kDeadline, .shared_memory = false})
                  .AugmentBag(bag, rows.data(), {})
                  .status(),
              HasError(StatusCode::kInvalidArgument, "injected error"));
  EXPECT_LT(absl::Now() - start_time, kDeadline / 2);
}

TEST(Client, RetryableTileErrorAffectsOnlyThatTile) {
  FakeServer server;
  uint64_t next_index = 0;
  const auto source = [&]() -> std::optional<IndexedTile> {
    if (next_index == 3) return std::nullopt;
    return IndexedTile{.index = next_index++};
  };
  std::vector<absl::Status> statuses;
  const auto sink = [&](const StylizedTile& result) {
    statuses.push_back(result.tile.status());
    return absl::OkStatus();
  };
  EXPECT_TRUE(server.CreateClient().StylizeTiles(source, sink, {}).ok());
  // Status equality includes the payload with the retry delay.
  EXPECT_THAT(statuses, testing::ElementsAre(absl::OkStatus(), MakeOverloadError("out of memory"),
                                             absl::OkStatus()));
  EXPECT_EQ(server.tile_stream_count(), 1);
}

TEST(Client, RetryableTileErrorFailsSpanCallWithoutRetry) {
  FakeServer server;
  std::vector<Tile> tiles(3);
  const absl::Status status = server.CreateClient().StylizeTiles(tiles, {}).status();
  EXPECT_THAT(status, HasError(StatusCode::kResourceExhausted, "tile 1: out of memory"));
  EXPECT_EQ(GetRetryDelay(status), absl::Milliseconds(200));
  EXPECT_EQ(server.tile_stream_count(), 1);
}

grpc::Status ReturnTwoRows(const v1::BagHeader& /*header*/, grpc::ServerContext& /*context*/,
                           BagStream& stream) {
  v1::AugmentBagResponse response;
  response.mutable_chunk()->set_rows(std::string(8, '\0'));
  stream.Write(response);
  return grpc::Status::OK;
}

TEST(Client, EmptyResponseDoesNotHideTheStatus) {
  FakeServer server([](const auto& /*header*/, auto& /*context*/, BagStream& stream) {
    v1::AugmentBagResponse response;
    response.mutable_chunk()->set_rows(std::string(4, '\0'));
    stream.Write(response);
    stream.Write({});
    return grpc::Status(grpc::StatusCode::NOT_FOUND, "injected error");
  });
  EXPECT_THAT(AugmentTwoRows(server.CreateClient()), HasError(StatusCode::kNotFound, "injected"));
}

TEST(Client, PinsEachModelAcrossCallsAndCopies) {
  FakeServer server(ReturnTwoRows);
  const Client client = server.CreateClient();
  server.SetModel("lung", "aa");
  EXPECT_TRUE(AugmentTwoRows(client).ok());

  server.SetModel("lung", "bb");
  EXPECT_THAT(AugmentTwoRows(Client(client), {.model = "lung"}),
              HasError(StatusCode::kFailedPrecondition, "expected digest aa; got digest bb"));
  EXPECT_TRUE(AugmentTwoRows(server.CreateClient()).ok());
  server.SetModel("lung", "aa", 3);
  EXPECT_THAT(AugmentTwoRows(client), HasError(StatusCode::kFailedPrecondition, "with 3 styles"));

  server.SetModel("colon", "cc");
  EXPECT_TRUE(AugmentTwoRows(client, {.model = "colon"}).ok());
  EXPECT_THAT(AugmentTwoRows(client), HasError(StatusCode::kFailedPrecondition, "lung and colon"));
  server.SetModel("lung", "aa");
  EXPECT_TRUE(AugmentTwoRows(client).ok());
}

TEST(Client, PinsListedAndStoredDigests) {
  FakeServer server(ReturnTwoRows);
  const Client listing_client = server.CreateClient();
  const Client resumed_client = server.CreateClient();
  server.SetModel("lung", "aa", 3);
  RequireOk(listing_client.ListModels());
  RequireOk(resumed_client.PinModel("lung", "aa"));
  const auto has_conflict = HasError(StatusCode::kFailedPrecondition, "got digest bb");
  EXPECT_THAT(listing_client.PinModel("lung", "bb"), has_conflict);

  server.SetModel("lung", "bb", 3);
  EXPECT_THAT(AugmentTwoRows(listing_client), has_conflict);
  EXPECT_THAT(AugmentTwoRows(resumed_client), has_conflict);
  server.SetModel("lung", "aa", 3);
  EXPECT_TRUE(AugmentTwoRows(resumed_client).ok());
}

TEST(Client, AllClientsOfAProcessAreOneCaller) {
  FakeServer server([](const auto& /*header*/, grpc::ServerContext& context, auto& /*stream*/) {
    const auto entry = context.client_metadata().find(kCallerMetadataKey);
    if (entry == context.client_metadata().end()) return grpc::Status::OK;
    return grpc::Status(grpc::StatusCode::ABORTED,
                        std::string(entry->second.data(), entry->second.size()));
  });
  const absl::Status status = AugmentTwoRows(server.CreateClient());
  EXPECT_THAT(std::string(status.message()), testing::MatchesRegex("[0-9a-f]{32}"));
  EXPECT_EQ(AugmentTwoRows(server.CreateClient()), status);
}

TEST(Client, RejectsOptionsThatCannotTakeEffect) {
  FakeServer server(ReturnTwoRows);
  const auto is_invalid = [](const char* text) {
    return HasError(StatusCode::kInvalidArgument, text);
  };
  EXPECT_THAT(AugmentTwoRows(server.CreateClient({.connections = 0})), is_invalid("connections"));
  EXPECT_THAT(AugmentTwoRows(server.CreateClient({.chunk_bytes = 0})), is_invalid("chunk_bytes"));
  EXPECT_THAT(AugmentTwoRows(server.CreateClient({.tls = ClientOptions::Tls{.key = "key"}})),
              is_invalid("set together"));
  EXPECT_THAT(AugmentTwoRows(Client(server.CreateChannel(), {.tls = ClientOptions::Tls()})),
              is_invalid("tls requires"));

  const auto embed = [&](const EmbedOptions& options) {
    const auto sink = [](const EmbeddedTile& /*tile*/) { return absl::OkStatus(); };
    return server.CreateClient().EmbedTiles([] { return std::nullopt; }, sink, options).status();
  };
  EXPECT_THAT(embed({.views = {}}), is_invalid("views"));
  EXPECT_THAT(embed({.tiles = {.view = View::kOriginal}}), is_invalid("tiles.view"));
  EXPECT_THAT(embed({.tiles = {.output_size = 64}}), is_invalid("tiles.output_size"));
}

TEST(Client, ServerBagStartsAfterSkippedRows) {
  FakeServer server([](const v1::BagHeader& header, auto& /*context*/, auto& /*stream*/) {
    return grpc::Status(grpc::StatusCode::ABORTED, absl::StrCat("skip ", header.file().skip()));
  });
  const auto sink = [](const v1::Accepted& /*accepted*/, std::string_view /*rows*/) {
    return absl::OkStatus();
  };
  EXPECT_THAT(
      server.CreateClient().AugmentServerBag({.path = "a.h5", .skip = 7}, {}, sink).status(),
      HasError(StatusCode::kAborted, "skip 7"));
}

TEST(TileError, DistinguishesZeroRetryDelayFromNone) {
  const absl::Status status = absl::InternalError("message");
  EXPECT_EQ(FromTileError(ToTileError(status)), status);
  EXPECT_EQ(FromTileError(ToTileError(MarkRetryable(status))), MarkRetryable(status));
  EXPECT_EQ(FromTileError(v1::TileError()).code(), StatusCode::kUnknown);
}

}  // namespace
}  // namespace slideaug
