// Tests the server with raw gRPC streams, as a third-party client would use it.

#include <grpcpp/create_channel.h>

#include <random>
#include <thread>

#include "absl/time/clock.h"
#include "proto/convert.h"
#include "proto/transport.h"
#include "server/server.h"
#include "slideaug/v1/augmentation.grpc.pb.h"
#include "tests/support/fixtures.h"
#include "tests/support/wait_until.h"

namespace slideaug {
namespace {

using absl::StatusCode;
using Request = v1::AugmentBagRequest;

Request MakeHeader(int64_t row_count) {
  Request request;
  request.mutable_header()->set_element_type(v1::ELEMENT_TYPE_FLOAT32);
  request.mutable_header()->set_width(kTestWidth);
  request.mutable_header()->set_rows(row_count);
  return request;
}

Request MakeRows(int64_t row_count, int64_t extra_bytes = 0) {
  Request request;
  request.set_rows(std::string(row_count * kTestWidth * sizeof(float) + extra_bytes, '\0'));
  return request;
}

class ProtocolTest : public testing::Test {
 protected:
  absl::Status SendRequests(const std::vector<Request>& requests) {
    grpc::ClientContext context;
    const auto stream = stub_->AugmentBag(&context);
    for (const Request& request : requests) stream->Write(request);
    stream->WritesDone();
    for (v1::AugmentBagResponse response; stream->Read(&response);) continue;
    return FromGrpcStatus(stream->Finish());
  }

  std::unique_ptr<Server> server_ = RequireOk(
      Server::Start({.engine = {.model_paths = {GetTestDenoiserPath()}, .thread_count = 2},
                     .listen_address = "127.0.0.1:0"}));
  std::unique_ptr<v1::Augmentation::Stub> stub_ = v1::Augmentation::NewStub(
      grpc::CreateChannel(server_->address(), grpc::InsecureChannelCredentials()));
};

TEST_F(ProtocolTest, RejectsMalformedStreams) {
  Request header_without_type = MakeHeader(1);
  header_without_type.mutable_header()->clear_element_type();
  EXPECT_THAT(SendRequests({}), HasInvalidArgumentError("got the end of the stream"));
  EXPECT_THAT(SendRequests({MakeRows(1)}), HasInvalidArgumentError("one header"));
  EXPECT_THAT(SendRequests({MakeHeader(1), MakeHeader(1)}), HasInvalidArgumentError("one header"));
  EXPECT_THAT(SendRequests({header_without_type}), HasInvalidArgumentError("element_type"));
  EXPECT_THAT(SendRequests({MakeHeader(-1)}), HasInvalidArgumentError("rows and first_row"));
  EXPECT_THAT(SendRequests({MakeHeader(1), Request()}),
              HasInvalidArgumentError("positive multiple of the row size"));
  EXPECT_THAT(SendRequests({MakeHeader(2), MakeRows(1, 3)}),
              HasInvalidArgumentError("positive multiple of the row size"));
  EXPECT_THAT(SendRequests({MakeHeader(30'000), MakeRows(30'000)}),
              HasInvalidArgumentError("at most 4194304 bytes; got 6720000"));
  EXPECT_THAT(SendRequests({MakeHeader(1), MakeRows(2)}), HasInvalidArgumentError("more rows"));
  EXPECT_THAT(SendRequests({MakeHeader(3), MakeRows(2)}), HasInvalidArgumentError("1 fewer rows"));
  EXPECT_TRUE(SendRequests({MakeHeader(3), MakeRows(2), MakeRows(1)}).ok());
}

TEST_F(ProtocolTest, CancellationAtAnyStageReleasesMemory) {
  std::mt19937 generator(0);
  for (int trial = 0; trial < 200; ++trial) {
    grpc::ClientContext context;
    const auto stream = stub_->AugmentBag(&context);
    for (int sent_count = 0, message_count = trial % 5; sent_count < message_count; ++sent_count)
      stream->Write(sent_count == 0 ? MakeHeader(1000) : MakeRows(100));
    absl::SleepFor(absl::Microseconds(generator() % 2000));
    context.TryCancel();
    EXPECT_EQ(stream->Finish().error_code(), grpc::CANCELLED);
  }
  EXPECT_TRUE(WaitUntil([&] { return server_->engine().budget().reserved_bytes() == 0; }));
  EXPECT_TRUE(SendRequests({MakeHeader(1), MakeRows(1)}).ok());
}

TEST_F(ProtocolTest, StalledReaderIsThrottledAndDelaysNoOtherCall) {
  grpc::ClientContext context;
  const auto stream = stub_->AugmentBag(&context);
  Request header = MakeHeader(1'000'000'000);
  header.mutable_header()->set_strength(0);
  std::atomic<int> written_megabytes = 0;
  std::jthread writer([&] {
    stream->Write(header);
    while (written_megabytes < 1000 && stream->Write(MakeRows(5000))) ++written_megabytes;
  });
  for (int previous_megabytes = -1; previous_megabytes != written_megabytes;
       absl::SleepFor(absl::Milliseconds(500)))
    previous_megabytes = written_megabytes;
  EXPECT_LT(written_megabytes, 1000);
  EXPECT_LT(server_->engine().budget().reserved_bytes(), 70 << 20);
  EXPECT_TRUE(SendRequests({MakeHeader(1), MakeRows(1)}).ok());

  server_->Stop(absl::Milliseconds(100));
  writer.join();
  for (v1::AugmentBagResponse response; stream->Read(&response);) continue;
  EXPECT_FALSE(stream->Finish().ok());
}

TEST_F(ProtocolTest, SecondServerCannotBindSameAddress) {
  EXPECT_THAT(Server::Start({.listen_address = server_->address()}).status(),
              HasError(StatusCode::kUnavailable, "in use"));
  const std::string socket_address = "unix:" + (CreateTempDirectory() / "socket").string();
  const auto first_server = RequireOk(Server::Start({.listen_address = socket_address}));
  EXPECT_THAT(Server::Start({.listen_address = socket_address}).status(),
              HasError(StatusCode::kUnavailable, "another server"));
}

// The model file does not exist, so no server here binds a socket.
TEST(ListenAddressTest, MustBeLoopbackUnlessInsecure) {
  const EngineOptions engine{.model_paths = {CreateTempDirectory() / "missing.safetensors"}};
  for (const char* address : {"0.0.0.0:0", "[::]:0", "127.0.0.1.invalid:0"}) {
    EXPECT_THAT(Server::Start({.engine = engine, .listen_address = address}).status(),
                HasError(StatusCode::kPermissionDenied, "--insecure"));
    EXPECT_THAT(Server::Start({.engine = engine, .metrics_address = address}).status(),
                HasError(StatusCode::kPermissionDenied, "--insecure"));
    EXPECT_THAT(
        Server::Start({.engine = engine, .listen_address = address, .insecure = true}).status(),
        HasError(StatusCode::kNotFound, "missing"));
  }
  for (const char* address : {"50051", ":50051", "localhost", "localhost:70000"}) {
    EXPECT_THAT(Server::Start({.engine = engine, .listen_address = address}).status(),
                HasInvalidArgumentError("HOST:PORT"));
  }
}

}  // namespace
}  // namespace slideaug
