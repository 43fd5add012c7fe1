#include <array>
#include <opencv2/imgproc.hpp>

#include "core/io/images/mat.h"
#include "core/io/images/synthetic.h"
#include "core/io/slides/tiff.h"
#include "core/io/slides/tiling.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

constexpr int kTileSide = 128;
constexpr double kMpp = 1;

std::vector<Point> SelectTileCorners(const RgbImage& image) {
  const Path path = CreateTempDirectory() / "slide.tiff";
  RequireOk(WriteTiledTiff(image, kMpp, path));
  return RequireOk(SelectTiles(RequireOk(Slide::Open(path)), {.mpp = kMpp, .size = kTileSide}))
      .corners;
}

// Green, teal, blue, light blue, violet blue, red, crimson, and two tinted blacks.
constexpr auto kInkColours = std::to_array<std::array<double, 3>>({{25, 120, 60},
                                                                   {30, 140, 140},
                                                                   {25, 65, 165},
                                                                   {70, 140, 215},
                                                                   {45, 35, 150},
                                                                   {205, 35, 35},
                                                                   {185, 40, 65},
                                                                   {28, 28, 45},
                                                                   {48, 36, 44}});

TEST(PenMarksTest, ExcludesBlurredStrokesAndKeepsTissue) {
  cv::RNG generator(1);
  const RgbImage tissue = GenerateSyntheticTissue({kTileSide, kTileSide}, 0);
  const RgbImage glass = GenerateSyntheticTissue({5 * kTileSide, 3 * kTileSide}, 0, 0);
  for (const auto& [red, green, blue] : kInkColours) {
    SCOPED_TRACE(absl::StrCat(red, " ", green, " ", blue));
    const cv::Mat transmittance(AsMat(glass).size(), CV_8UC3, cv::Scalar::all(255));
    const cv::Scalar white = cv::Scalar::all(255);
    cv::line(transmittance, {generator.uniform(300, 560), -50}, {generator.uniform(300, 560), 450},
             white + (cv::Scalar(red, green, blue) - white) * generator.uniform(0.85, 1.0),
             generator.uniform(90, 200));
    cv::GaussianBlur(transmittance, transmittance, {}, generator.uniform(1.0, 12.0));
    RgbImage image = CreateWhiteImage(glass.size);
    cv::multiply(AsMat(glass), transmittance, AsMat(image), 1.0 / 255);
    CopyOverlap(AsMat(tissue), {0, kTileSide}, AsMat(image));
    EXPECT_THAT(SelectTileCorners(image), testing::ElementsAre(Point{0, kTileSide}));
  }
}

TEST(PenMarksTest, KeepsTissueThatHasTheColourOfInk) {
  const RgbImage tissue = GenerateSyntheticTissue({2 * kTileSide, kTileSide}, 0);
  cv::Mat grey;
  cv::cvtColor(AsMat(tissue), grey, cv::COLOR_RGB2GRAY);
  // Grey tissue is background regardless of its detail, so the blacks are excluded.
  for (const std::array<double, 3>& colour : std::span(kInkColours).first(7)) {
    SCOPED_TRACE(testing::PrintToString(colour));
    // Maps white to white, and the grey level of the stroma, 150, to `colour`.
    std::array<cv::Mat, 3> channels;
    for (int channel = 0; channel < 3; ++channel) {
      const double slope = (255 - colour[channel]) / (255 - 150);
      grey.convertTo(channels[channel], CV_8U, slope, 255 * (1 - slope));
    }
    RgbImage image = CreateWhiteImage(tissue.size);
    cv::merge(channels, AsMat(image));
    EXPECT_THAT(SelectTileCorners(image), testing::SizeIs(2));
  }
}

}  // namespace
}  // namespace slideaug
