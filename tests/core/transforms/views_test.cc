#include "core/transforms/views/views.h"

#include <hwy/targets.h>
#include <sys/mman.h>
#include <unistd.h>

#include <opencv2/imgproc.hpp>

#include "core/io/images/mat.h"
#include "core/transforms/pixels/formats.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

// Memory that ends or begins at an inaccessible page, so that an access outside it crashes.
class GuardedMemory {
 public:
  GuardedMemory(size_t byte_count, bool guards_end) {
    const size_t page_size = getpagesize();
    const size_t usable_size = (byte_count + page_size - 1) / page_size * page_size;
    mapping_size_ = usable_size + 2 * page_size;
    mapping_ = static_cast<uint8_t*>(
        mmap(nullptr, mapping_size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    EXPECT_EQ(mprotect(mapping_ + page_size, usable_size, PROT_READ | PROT_WRITE), 0);
    data_ = mapping_ + page_size + (guards_end ? usable_size - byte_count : 0);
  }
  GuardedMemory(const GuardedMemory&) = delete;
  ~GuardedMemory() { munmap(mapping_, mapping_size_); }

  uint8_t* data() const { return data_; }

 private:
  uint8_t* mapping_;
  size_t mapping_size_;
  uint8_t* data_;
};

// Runs each test with every instruction set that is compiled in and that this CPU has.
class ViewKernelTest : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override {
    if ((hwy::SupportedTargets() & GetParam()) == 0) GTEST_SKIP() << "the CPU lacks this target";
    hwy::SetSupportedTargetsForTest(GetParam());
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  // Includes sides below and around every vector width, and beyond one strip of a warp.
  std::vector<RgbImage> CreateImages() {
    std::vector<ImageSize> sizes = {{1, 40}, {40, 1}, {2, 90}, {300, 3}, {64, 64}, {101, 101}};
    for (int side = 1; side <= 13; ++side) sizes.push_back({side, side});
    for (int index = 0; index < 10; ++index)
      sizes.push_back({generator_.uniform(2, 70), generator_.uniform(2, 70)});
    std::vector<RgbImage> images;
    for (const ImageSize size : sizes) {
      images.push_back(CreateWhiteImage(size));
      generator_.fill(AsMat(images.back()), cv::RNG::UNIFORM, 0, 256);
    }
    return images;
  }

  static RgbImage ApplySteps(std::span<const SelectedStep> steps, const RgbImage& image) {
    RgbImage in_place = image;
    RequireOk(ApplyViewSteps(steps, {}, in_place, in_place));
    for (const bool guards_end : {false, true}) {
      const GuardedMemory input(image.bytes.size(), guards_end);
      const GuardedMemory output(image.bytes.size(), guards_end);
      const PixelSpan source(input.data(), image.size);
      const PixelSpan destination(output.data(), image.size);
      std::ranges::copy(image.bytes, source.data);
      RequireOk(ApplyViewSteps(steps, {}, source, destination));
      EXPECT_TRUE(source.ToImage() == image);
      EXPECT_TRUE(destination.ToImage() == in_place);
    }
    return in_place;
  }

  // `reference` returns the expected result for an image and the values of the view's only step.
  template <typename Reference>
  void CompareWithReference(std::string_view view_text, double max_error, double max_mean_error,
                            Reference reference) {
    const View view = RequireOk(View::FromText(view_text));
    double error_sum = 0;
    double level_count = 0;
    for (const RgbImage& image : CreateImages()) {
      for (int repetition = 0; repetition < 4; ++repetition) {
        SCOPED_TRACE(absl::StrCat(image.size.width, " x ", image.size.height));
        std::vector<float> values = DrawViewParameters(
            view, generator_.next(), 0, {.is_square = image.size.width == image.size.height});
        const RgbImage actual = ApplySteps(ListSelectedSteps(view, values), image);
        const cv::Mat expected = reference(AsMat(image).clone(), values);
        EXPECT_LE(cv::norm(AsMat(actual), expected, cv::NORM_INF), max_error);
        error_sum += cv::norm(AsMat(actual), expected, cv::NORM_L1);
        level_count += static_cast<double>(image.bytes.size());
      }
    }
    EXPECT_LE(error_sum / level_count, max_mean_error);
  }

  cv::RNG generator_{1};
};

// Samples at the positions of a CV_32FC2 map, rounded to 1/32 pixel.
cv::Mat RemapInFixedPoint(const cv::Mat& pixels, const cv::Mat& positions) {
  cv::Mat coordinates, fractions, result;
  cv::convertMaps(positions, {}, coordinates, fractions, CV_16SC2);
  cv::remap(pixels, result, coordinates, fractions, cv::INTER_LINEAR, cv::BORDER_REFLECT_101);
  return result;
}

TEST_P(ViewKernelTest, RotationMatchesOpenCv) {
  CompareWithReference("rotation", 0, 0, [](cv::Mat pixels, std::span<const float> values) {
    for (int turn = 0; turn < static_cast<int>(values[0]); ++turn)
      cv::rotate(pixels.clone(), pixels, cv::ROTATE_90_COUNTERCLOCKWISE);
    if (values[1] != 0) cv::flip(pixels, pixels, 1);
    return pixels;
  });
}

// The Python tests check the maps themselves against scikit-image.
TEST_P(ViewKernelTest, AffineSamplingMatchesOpenCv) {
  for (const char* text :
       {"affine@displacement=-0.15..0.15", "warp@angle=-180..180@zoom=0.25..2"}) {
    CompareWithReference(text, 0, 0, [](const cv::Mat& pixels, std::span<float> values) {
      const SelectedStep step{values.size() == 6 ? StepKind::kAffine : StepKind::kWarp, values};
      const AffineMap map =
          RequireOk(CreateStepArguments(step, {pixels.cols, pixels.rows})).affine_map;
      cv::Mat_<cv::Point2f> positions(pixels.size());
      for (int y = 0; y < pixels.rows; ++y) {
        for (int x = 0; x < pixels.cols; ++x) {
          const PixelPosition source = map.GetSource({x, y});
          positions(y, x) = cv::Point2f(cv::Point(source.x, source.y)) / kSubpixelCount;
        }
      }
      return RemapInFixedPoint(pixels, positions);
    });
  }
}

// A position that rounds to the next 1/32 pixel changes a level of white noise by up to 8.
TEST_P(ViewKernelTest, ElasticMatchesOpenCv) {
  CompareWithReference("elastic", 8, 0.002, [](const cv::Mat& pixels, std::span<float> values) {
    const double short_side = std::min(pixels.cols, pixels.rows);
    const double cell_side = std::max(1.0, short_side / 48);
    cv::Mat_<cv::Point2f> field(cvRound(pixels.rows / cell_side), cvRound(pixels.cols / cell_side));
    const double amplitude = 2 * short_side / cell_side;
    cv::RNG(RequireOk(CreateStepArguments({StepKind::kElastic, values}, {})).elastic_seed)
        .fill(field, cv::RNG::UNIFORM, -amplitude, amplitude);
    cv::GaussianBlur(field, field, {}, 0.06 * short_side / cell_side, 0, cv::BORDER_REFLECT);
    cv::resize(field.clone(), field, pixels.size());
    for (int y = 0; y < pixels.rows; ++y) {
      for (int x = 0; x < pixels.cols; ++x) field(y, x) += cv::Point2f(cv::Point(x, y));
    }
    return RemapInFixedPoint(pixels, field);
  });
}

TEST_P(ViewKernelTest, BlurMatchesOpenCv) {
  for (const char* text : {"blur@radius=0.01..1.6", "blur@radius=1.6..10"}) {
    CompareWithReference(text, 1, 0.01, [](cv::Mat pixels, std::span<const float> values) {
      cv::GaussianBlur(pixels, pixels, {}, values[0]);
      return pixels;
    });
  }
}

TEST_P(ViewKernelTest, SharpnessMatchesOpenCv) {
  CompareWithReference("sharpness@factor=0..8", 1, 0.05, [](cv::Mat pixels, auto& values) {
    cv::Mat floats, blurred;
    pixels.convertTo(floats, CV_32F);
    cv::GaussianBlur(floats, blurred, {5, 5}, 0);
    cv::addWeighted(floats, values[0], blurred, 1 - values[0], 0, pixels, CV_8U);
    return pixels;
  });
}

// A contrast of 3 triples a brightness that rounds the other way.
TEST_P(ViewKernelTest, ColourMatchesOpenCv) {
  CompareWithReference(
      "colour@brightness=0.1..2@contrast=0.1..3", 3, 0.01, [](cv::Mat pixels, auto& values) {
        pixels.convertTo(pixels, CV_8U, values[0]);
        const double mean_luma = cv::mean(pixels).dot(cv::Scalar(0.299, 0.587, 0.114));
        pixels.convertTo(pixels, CV_8U, values[1], mean_luma * (1 - values[1]));
        return pixels;
      });
}

TEST_P(ViewKernelTest, ComposedViewEqualsItsStepsInTurn) {
  for (const char* text : {"composed", "hsv+hed+blur+macenko+elastic+reinhard", "original"}) {
    const View view = RequireOk(View::FromText(text));
    for (RgbImage expected : CreateImages()) {
      std::vector<float> values =
          DrawViewParameters(view, generator_.next(), 0, {.is_square = false});
      const std::vector<SelectedStep> steps = ListSelectedSteps(view, values);
      const RgbImage actual = ApplySteps(steps, expected);
      for (const SelectedStep& step : steps)
        RequireOk(ApplyViewSteps({&step, 1}, {}, expected, expected));
      EXPECT_TRUE(actual == expected) << text;
    }
  }
}

TEST_P(ViewKernelTest, FormatsRoundTripAndRejectInvalidValues) {
  using enum DType;
  for (const RgbImage& image : CreateImages()) {
    for (const DType dtype : {kUInt8, kFloat16, kBFloat16, kFloat32, kFloat64}) {
      const PixelFormat format{dtype, generator_.uniform(0, 2) == 1};
      const int value_size = Info(dtype).size;
      const GuardedMemory memory(image.bytes.size() * value_size, /*guards_end=*/true);
      auto* bytes = reinterpret_cast<std::byte*>(memory.data());
      ConvertToFormat(image, format, bytes);
      RgbImage actual = CreateWhiteImage(image.size);
      EXPECT_TRUE(ConvertFromFormat(bytes, format, actual));
      EXPECT_TRUE(actual == image) << Info(dtype).name;
      if (dtype == kUInt8) continue;
      // All ones is NaN in every type.
      const int index = generator_.uniform(0, static_cast<int>(image.bytes.size()));
      std::memset(bytes + index * value_size, 0xFF, value_size);
      EXPECT_FALSE(ConvertFromFormat(bytes, format, actual)) << Info(dtype).name;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, ViewKernelTest, testing::Values(HWY_SSE2, HWY_AVX2, HWY_AVX3),
                         [](const auto& info) { return hwy::TargetName(info.param); });

TEST(ViewStepTest, OversizedWarpIsRefused) {
  std::array values{10.F, 1.F};
  EXPECT_THAT(CreateStepArguments({StepKind::kWarp, values}, {kMaxWarpedSide + 1, 2}).status(),
              HasInvalidArgumentError("at most 32766 pixels; got 32767 x 2"));
}

}  // namespace
}  // namespace slideaug
