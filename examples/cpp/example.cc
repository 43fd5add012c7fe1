// Usage: example ADDRESS BAG WIDTH TILE
//
// Augments BAG, a file of raw float32 rows with WIDTH features, for three epochs, and stylizes the
// PNG file TILE. Writes the results to the current directory.

#include <fstream>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

#include "client/cpp/client.h"
#include "client/cpp/prefetcher.h"

namespace {

std::string ReadFile(const std::string& path) {
  return (std::ostringstream() << std::ifstream(path, std::ios::binary).rdbuf()).str();
}

absl::Status AugmentBag(const slideaug::Client& client, const std::string& rows, int64_t width) {
  const slideaug::BagView bag{
      .rows = std::ssize(rows) / width / 4, .width = width, .data = rows.data()};
  // Two epochs are augmented in the background while the current epoch is consumed.
  slideaug::Prefetcher<absl::StatusOr<std::string>> prefetcher(
      /*item_count=*/3, /*depth=*/2, [&](uint64_t epoch) -> absl::StatusOr<std::string> {
        std::string output = rows;
        const auto accepted =
            client.AugmentBag(bag, output.data(), {.randomness = {.seed = 1, .epoch = epoch}});
        if (!accepted.ok()) return accepted.status();
        return output;
      });
  for (int epoch = 0; const auto result = prefetcher.Next(); ++epoch) {
    if (!result->ok()) return result->status();
    std::ofstream("epoch-" + std::to_string(epoch) + ".f32", std::ios::binary) << **result;
  }
  return absl::OkStatus();
}

absl::Status StylizeTile(const slideaug::Client& client, const std::string& png) {
  constexpr auto kPng = slideaug::ImageEncoding::kPng;
  std::vector<slideaug::Tile> tiles = {{.encoding = kPng, .bytes = png}};
  const auto accepted =
      client.StylizeTiles(tiles, {.output_encoding = kPng, .randomness = {.seed = 1}});
  if (accepted.ok()) std::ofstream("styled.png", std::ios::binary) << tiles[0].bytes;
  return accepted.status();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 5 || std::stoi(argv[3]) < 1) {
    std::cerr << "usage: example ADDRESS BAG WIDTH TILE\n";
    return 2;
  }
  const slideaug::Client client(argv[1]);
  absl::Status status = AugmentBag(client, ReadFile(argv[2]), std::stoi(argv[3]));
  status.Update(StylizeTile(client, ReadFile(argv[4])));
  std::cout << status << '\n';
  return status.ok() ? 0 : 1;
}
