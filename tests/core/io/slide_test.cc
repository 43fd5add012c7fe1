#include "core/io/slides/slide.h"

#include "core/io/images/synthetic.h"
#include "core/io/images/transforms.h"
#include "core/io/slides/tiff.h"
#include "core/io/slides/tiling.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

Path WriteTempSlide(const RgbImage& image) {
  Path path = CreateTempDirectory() / "a slide [1].tiff";
  RequireOk(WriteTiledTiff(image, 0.25, path));
  return path;
}

TEST(SlideTest, ReadsRegionsAndPadsOutOfBoundsWithWhite) {
  const RgbImage image = GenerateSyntheticTissue({600, 600}, 0);
  const Slide slide = RequireOk(Slide::Open(WriteTempSlide(image)));
  EXPECT_EQ(slide.mpp(), 0.25);
  EXPECT_EQ(slide.bounds().width, 600);
  EXPECT_EQ(RequireOk(slide.ReadRegion({200, 200}, 200, 200)), CropCentre(image, 200));
  EXPECT_EQ(RequireOk(slide.ReadRegion({0, 0}, 600, 300)), DownscaleImage(image, 300));
  EXPECT_EQ(RequireOk(slide.ReadRegion({-50, 700}, 2, 2)).bytes, std::string(12, '\xFF'));
}

TEST(SlideTest, CorruptionYieldsErrorInsteadOfBlankTile) {
  const Path path = WriteTempSlide(GenerateSyntheticTissue({600, 600}, 0));
  std::string bytes = RequireOk(ReadFile(path));
  bytes.replace(bytes.size() / 3, bytes.size() / 3, bytes.size() / 3, '\xFF');
  RequireOk(WriteFile(path, {bytes}));
  EXPECT_THAT(RequireOk(Slide::Open(path)).ReadRegion({0, 0}, 600, 64).status(),
              HasError(absl::StatusCode::kDataLoss, path.string()));
  RequireOk(WriteFile(path, {bytes.substr(0, 5000)}));
  EXPECT_THAT(Slide::Open(path).status(), HasInvalidArgumentError("truncated"));
}

TEST(SlideTest, SelectsOnlyTissueTiles) {
  const RgbImage background = GenerateSyntheticTissue({256, 256}, 0, 0);
  const RgbImage tissue = GenerateSyntheticTissue({256, 256}, 0);
  const Slide sparse_slide = RequireOk(Slide::Open(
      WriteTempSlide(CreateImageGrid({{background, background, tissue, background}}, 4))));
  const TileGrid grid = RequireOk(SelectTiles(sparse_slide, {.mpp = 0.505, .size = 128}));
  EXPECT_EQ(grid.span, 256);
  EXPECT_THAT(grid.corners, testing::ElementsAre(Point{512, 0}));
  EXPECT_THAT(
      RequireOk(SelectTiles(RequireOk(Slide::Open(WriteTempSlide(background))), {.size = 32}))
          .corners,
      testing::IsEmpty());
}

}  // namespace
}  // namespace slideaug
