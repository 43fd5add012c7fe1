#pragma once

#include <grpcpp/channel.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "core/api/requests.h"
#include "core/base/whitening.h"
#include "slideaug/v1/model.pb.h"

namespace slideaug {

class ConnectionPool;

// If an option is invalid, every call fails with INVALID_ARGUMENT.
struct ClientOptions {
  // Connections per comma-separated address. A large bag or span of tiles is split across them,
  // because a single connection cannot saturate a GPU.
  int connections = 4;
  // Maximum size of the rows in one request message.
  int64_t chunk_bytes = 1 << 20;
  // A call fails if it takes longer than `deadline` or makes no progress for `stall_timeout`.
  // Independently of both, keepalive pings detect an unresponsive server within 30 seconds.
  absl::Duration deadline = absl::InfiniteDuration();
  absl::Duration stall_timeout = absl::Minutes(5);
  std::string token;  // Bearer token, if the server requires one.
  // If the server is unreachable or overloaded, or the connection is lost, the call is retried
  // from its first missing result. It fails once retries have produced no result for this long.
  absl::Duration retry_for = absl::Minutes(1);

  // `authority`, `certificate` and `key` hold PEM text, not paths.
  struct Tls {
    std::string authority;  // Trusted CA certificates. If empty, the system's CAs are trusted.
    std::string certificate;
    std::string key;
    std::string server_name;  // Expected name in the server's certificate. Defaults to the host.
  };
  std::optional<Tls> tls;

  // Exchanges rows and raw tiles with a server on the same host through shared memory or CUDA IPC.
  // Wherever that is not possible, and if this is false, gRPC messages carry them.
  bool shared_memory = true;
};

// A non-owning view of a dense, row-major bag.
struct BagView {
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t width = 0;
  const void* data = nullptr;
  // For a row range of a larger bag: the index of its first row. Use the same `Randomness::key`
  // for all ranges of a bag.
  int64_t first_row = 0;
};

struct IndexedTile {
  uint64_t index = 0;  // Together with the Randomness, determines the tile's draws.
  Tile tile;
};

struct StylizedTile {
  uint64_t index = 0;
  int64_t style_index = 0;  // -1 if the tile skipped the style step of its view.
  // An error affects only this tile, and the client does not retry it. A transient error, such as
  // out of memory, has a retry delay in the payload "slideaug/retry-after".
  absl::StatusOr<Tile> tile;
  std::vector<float> parameters;
};

struct EmbeddedTile {
  uint64_t index = 0;
  // One row per view. Errors are reported as in StylizedTile::tile.
  absl::StatusOr<std::vector<float>> features;
  std::vector<float> parameters;  // The sampled parameters, concatenated in view order.
};

// Returns the next tile, or nullopt at the end of the input.
using TileSource = absl::FunctionRef<std::optional<IndexedTile>()>;

// Receives the results for a file on the server, in order. `Accepted::contents` has the indices
// and coordinates of the selected rows or tiles.
template <typename Result>
using FileSink = absl::FunctionRef<absl::Status(const v1::Accepted&, Result)>;

// Client for a slideaug server. Thread-safe; copies share their connections. Each streaming call
// returns the server's Accepted message, which names the model and the seed that were used. An
// error from a sink cancels the call and is returned unchanged.
//
// A Client and its copies pin each model to the digest that they first receive for it, from any
// method. A later call that another model would serve fails with FAILED_PRECONDITION before it
// returns a result. Use one Client for an entire run, and a new one to accept a replaced model.
class Client {
 public:
  // `address` is unix:PATH or a comma-separated list of HOST:PORT. Calls are distributed round
  // robin over all IP addresses of all hosts. Connections are opened by the first call.
  explicit Client(const std::string& address, const ClientOptions& options = {});
  // `channel` is the only connection, so `options` must set neither `tls` nor `connections`.
  explicit Client(std::shared_ptr<grpc::Channel> channel, const ClientOptions& options = {});

  absl::StatusOr<std::vector<v1::ModelInfo>> ListModels() const;

  // Fetches the whitening of a denoiser, for the first layer of a classifier. An empty `model_name`
  // selects the only denoiser. Fails with FAILED_PRECONDITION unless ModelInfo::has_whitening.
  absl::StatusOr<Whitening> GetWhitening(std::string_view model_name = {}) const;

  // Pins the model called `name` before its first use, for a run that resumes from a stored digest.
  // Fails with FAILED_PRECONDITION if the model is already pinned to another digest.
  absl::Status PinModel(std::string_view name, std::string_view digest) const;

  // Writes the result, which has the size of `bag`, to `output`. `output` may equal `bag.data`;
  // its contents are unspecified after an error. An empty `Randomness::key` is derived from the
  // bag's contents, so different bags get different noise under one seed.
  absl::StatusOr<v1::Accepted> AugmentBag(BagView bag, void* output, BagOptions options) const;

  // Like AugmentBag, for `bag.data` and `output` in the memory of one GPU. Its copies run on
  // `cuda_stream`, a cudaStream_t of that GPU's primary context, and are complete when it returns.
  // Loads the NVIDIA driver at run time, and fails with FAILED_PRECONDITION if there is none.
  absl::StatusOr<v1::Accepted> AugmentDeviceBag(BagView bag, void* output, BagOptions options,
                                                void* cuda_stream = nullptr) const;

  // Streams the tiles from `source` and passes their results to `sink`, in order. Both callbacks
  // run on the calling thread, so `source` must not wait for `sink`.
  absl::StatusOr<v1::Accepted> StylizeTiles(TileSource source,
                                            absl::FunctionRef<absl::Status(StylizedTile)> sink,
                                            TileOptions options) const;

  // Replaces each tile with its result. An error for any tile fails the call, in which case some
  // tiles may already have been replaced.
  absl::StatusOr<v1::Accepted> StylizeTiles(std::span<Tile> tiles, TileOptions options) const;

  // Streams like StylizeTiles, but returns each tile's encoder features for the requested views.
  absl::StatusOr<v1::Accepted> EmbedTiles(TileSource source,
                                          absl::FunctionRef<absl::Status(EmbeddedTile)> sink,
                                          EmbedOptions options) const;

  // These read a file under the server's --data-root. AugmentServerBag passes one or more
  // complete rows to each invocation of `sink`.
  absl::StatusOr<v1::Accepted> AugmentServerBag(const ServerFile& bag, const BagOptions& options,
                                                FileSink<std::string_view> sink) const;
  absl::StatusOr<v1::Accepted> StylizeSlide(const ServerFile& slide, TileOptions options,
                                            FileSink<StylizedTile> sink) const;
  absl::StatusOr<v1::Accepted> EmbedSlide(const ServerFile& slide, EmbedOptions options,
                                          FileSink<EmbeddedTile> sink) const;

 private:
  std::shared_ptr<ConnectionPool> pool_;
};

}  // namespace slideaug
