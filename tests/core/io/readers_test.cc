// Tests the project's file readers on round trips and corrupt input. tests/python tests them on
// files written by PyTorch, NumPy and h5py.

#include <random>

#include "core/io/bags/synthetic.h"
#include "core/io/images/codec.h"
#include "core/io/images/synthetic.h"
#include "core/io/images/tile_codec.h"
#include "core/io/weights/model_file.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

class BagFormatTest : public testing::TestWithParam<const char*> {
 protected:
  Path path_ = CreateTempDirectory() / (std::string("bag.") + GetParam());
};

TEST_P(BagFormatTest, RoundTripsFeatures) {
  for (const int64_t row_count : {0, 1, 37}) {
    const Bag bag = GenerateSyntheticBag(row_count, 5, 0);
    RequireOk(WriteBag(bag, path_));
    EXPECT_EQ(RequireOk(RequireOk(ReadBag(path_)).features.Load()), RequireOk(bag.features.Load()));
  }
}

TEST_P(BagFormatTest, RejectsTruncatedFiles) {
  RequireOk(WriteBag(GenerateSyntheticBag(3, 5, 0), path_));
  const std::string contents = RequireOk(ReadFile(path_));
  for (size_t prefix_bytes = 0; prefix_bytes < contents.size();
       prefix_bytes += 1 + prefix_bytes / 50) {
    RequireOk(WriteFile(path_, {contents.substr(0, prefix_bytes)}));
    EXPECT_THAT(ReadBag(path_).status().message(), testing::HasSubstr(path_.string()))
        << prefix_bytes;
  }
}

INSTANTIATE_TEST_SUITE_P(AllFormats, BagFormatTest, testing::Values("h5", "pt", "npy"),
                         [](const auto& test) { return test.param; });

TEST(ModelFileTest, CorruptionYieldsErrorOrConsistentTensors) {
  const Path path = CreateTempDirectory() / "model.safetensors";
  RequireOk(WriteModelFile({.tensors = {{"a", GenerateSyntheticFeatures(2, 3, 0)},
                                        {"b", GenerateSyntheticFeatures(1, 2, 0)}}},
                           path));
  const std::string contents = RequireOk(ReadFile(path));
  std::mt19937 generator(0);
  int rejected_count = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    std::string bytes = contents;
    bytes[generator() % bytes.size()] =
        static_cast<char>(trial % 2 == 0 ? generator() : '0' + generator() % 10);
    RequireOk(WriteFile(path, {bytes}));
    const absl::StatusOr<ModelFile> model = ReadModelFile(path);
    rejected_count += model.ok() ? 0 : 1;
    for (const auto& [name, array] : model.value_or(ModelFile()).tensors)
      EXPECT_EQ(RequireOk(ByteSize(array.dtype, array.shape)), array.bytes.size());
  }
  EXPECT_GT(rejected_count, 1000);
}

TEST(ModelFileTest, RejectsNewerFormatVersion) {
  const Path path = CreateTempDirectory() / "model.safetensors";
  RequireOk(WriteModelFile({}, path));
  std::string bytes = RequireOk(ReadFile(path));
  bytes[bytes.find("\"1\"") + 1] = '9';
  RequireOk(WriteFile(path, {bytes}));
  EXPECT_THAT(ReadModelFile(path).status(), HasInvalidArgumentError("upgrade slideaug"));
}

TEST(TileCodecTest, ReadsSizeFromHeaderAndRejectsTruncatedImages) {
  for (const ImageEncoding encoding : {ImageEncoding::kPng, ImageEncoding::kJpeg}) {
    const std::string contents =
        RequireOk(EncodeTile(GenerateSyntheticTissue({91, 45}, 0), encoding)).bytes;
    EXPECT_EQ(RequireOk(ReadTileSize({.encoding = encoding, .bytes = contents})),
              (ImageSize{91, 45}));
    for (const size_t prefix_bytes :
         {size_t{0}, size_t{20}, contents.size() / 2, contents.size() * 9 / 10}) {
      EXPECT_FALSE(DecodeImage(contents.substr(0, prefix_bytes)).ok())
          << prefix_bytes << " of " << contents.size();
    }
  }
}

}  // namespace
}  // namespace slideaug
