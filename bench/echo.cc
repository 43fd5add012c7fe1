// Usage: slideaug_echo ROW_COUNT WIDTH SECONDS
//
// Measures the upper bound on transport throughput. A minimal gRPC server echoes float32 rows over
// loopback TCP in slideaug's message types, without reading them. Prints rows per second in the
// format of `slideaug bench --json`.

#include <grpcpp/grpcpp.h>
#include <malloc.h>

#include <nlohmann/json.hpp>
#include <print>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "slideaug/v1/augmentation.grpc.pb.h"

namespace slideaug::v1 {
namespace {

constexpr size_t kChunkBytes = 1 << 20;
constexpr int kRoundCount = 5;

class EchoService final : public Augmentation::Service {
  grpc::Status AugmentBag(
      grpc::ServerContext* /*context*/,
      grpc::ServerReaderWriter<AugmentBagResponse, AugmentBagRequest>* stream) override {
    AugmentBagResponse response;
    for (AugmentBagRequest request; stream->Read(&request);) {
      response.mutable_chunk()->set_rows(request.rows());
      stream->Write(response);
    }
    return grpc::Status::OK;
  }
};

// Sends `input` and copies the responses into `output`, which has the same size. Every client of
// the service has to make that copy into the caller's memory.
void EchoBag(Augmentation::Stub& stub, std::string_view input, std::string& output) {
  grpc::ClientContext context;
  const auto stream = stub.AugmentBag(&context);
  std::jthread writer([&] {
    AugmentBagRequest request;
    for (size_t offset = 0; offset < input.size(); offset += kChunkBytes) {
      request.set_rows(absl::MakeCordFromExternal(input.substr(offset, kChunkBytes), [] {}));
      stream->Write(request);
    }
    stream->WritesDone();
  });
  size_t received_bytes = 0;
  for (AugmentBagResponse response; stream->Read(&response);) {
    for (const std::string_view fragment : response.chunk().rows().Chunks())
      received_bytes += fragment.copy(&output[received_bytes], fragment.size());
  }
  writer.join();
  const grpc::Status status = stream->Finish();
  if (!status.ok()) throw std::runtime_error("echo call failed: " + status.error_message());
  if (received_bytes != input.size()) {
    throw std::runtime_error(
        absl::StrCat("expected an echo of ", input.size(), " bytes; got ", received_bytes));
  }
}

// Returns rows per second for each round, after one warm-up round.
std::vector<double> MeasureThroughput(size_t row_count, size_t width, absl::Duration duration) {
  EchoService service;
  int port = 0;
  grpc::ServerBuilder builder;
  builder.RegisterService(&service).AddListeningPort("127.0.0.1:0",
                                                     grpc::InsecureServerCredentials(), &port);
  const auto server = builder.BuildAndStart();
  grpc::ChannelArguments channel_arguments;
  channel_arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  const auto stub = Augmentation::NewStub(grpc::CreateCustomChannel(
      absl::StrCat("127.0.0.1:", port), grpc::InsecureChannelCredentials(), channel_arguments));

  const std::string input(row_count * width * sizeof(float), 'x');
  std::string output = input;
  const auto measure_round = [&] {
    const absl::Time start_time = absl::Now();
    size_t echoed_row_count = 0;
    for (; absl::Now() - start_time < duration / kRoundCount; echoed_row_count += row_count)
      EchoBag(*stub, input, output);
    return static_cast<double>(echoed_row_count) / absl::ToDoubleSeconds(absl::Now() - start_time);
  };
  measure_round();
  std::vector<double> rates(kRoundCount);
  for (double& rate : rates) rate = measure_round();
  return rates;
}

}  // namespace
}  // namespace slideaug::v1

// NOLINTNEXTLINE(bugprone-exception-escape): std::terminate reports a failed benchmark
int main(int argc, char** argv) {
  if (argc != 4) {
    std::println(stderr, "usage: slideaug_echo ROW_COUNT WIDTH SECONDS");
    return 2;
  }
  // The allocator thresholds match those of the slideaug executable.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
  const std::vector<double> rates = slideaug::v1::MeasureThroughput(
      std::stoul(argv[1]), std::stoul(argv[2]), absl::Seconds(std::stod(argv[3])));
  std::println("{}", nlohmann::json{{"rates", rates}}.dump());
}
