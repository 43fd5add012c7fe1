#include "core/io/images/codec.h"

#include "core/io/images/synthetic.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

TEST(ImageCodecTest, RejectsJpegWithMissingData) {
  const RgbImage image = GenerateSyntheticTissue({128, 128}, 0);
  std::string bytes = RequireOk(EncodeImage(image, ".jpg"));
  EXPECT_GT(ComputePsnr(RequireOk(DecodeImage(bytes)).bytes, image.bytes), 28);
  bytes.erase(bytes.size() / 3, bytes.size() / 3);
  EXPECT_THAT(DecodeImage(bytes).status(), HasInvalidArgumentError("Corrupt JPEG data"));
}

}  // namespace
}  // namespace slideaug
