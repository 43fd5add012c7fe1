#include "core/io/images/synthetic.h"
#include "core/io/images/tiff/chunk_cache.h"
#include "core/io/slides/formats.h"
#include "core/io/slides/slide.h"
#include "core/io/slides/tiff.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

using testing::ElementsAre;

TEST(SlideFilesTest, ListsCompanionFiles) {
  const Path directory = CreateTempDirectory();
  std::filesystem::create_directory(directory / "a");
  for (const char* name : {"a.mrxs", "a/Data0.dat", "a/Slidedat.ini", "b.jpg", "ab.jpg"})
    RequireOk(WriteFile(directory / name, {"data"}));
  RequireOk(
      WriteFile(directory / "b.vms", {"[Virtual Microscope Specimen]\r\nImageFile=b.jpg\r\n"}));
  EXPECT_THAT(
      RequireOk(ListSlideDataFiles(directory / "a.mrxs")),
      ElementsAre(directory / "a.mrxs", directory / "a/Data0.dat", directory / "a/Slidedat.ini"));
  EXPECT_THAT(RequireOk(ListSlideDataFiles(directory / "b.vms")),
              ElementsAre(directory / "b.vms", directory / "b.jpg"));
}

TEST(SlideFilesTest, ReadFailsAfterSlideIsReplaced) {
  const Path path = CreateTempDirectory() / "slide.tiff";
  RequireOk(WriteTiledTiff(GenerateSyntheticTissue({64, 64}, 0), 0.5, path));
  const Slide slide = RequireOk(Slide::Open(path));
  RequireOk(slide.ReadRegion({0, 0}, 64, 64));
  RequireOk(WriteTiledTiff(GenerateSyntheticTissue({64, 64}, 1), 0.5, path));
  EXPECT_THAT(slide.ReadRegion({0, 0}, 64, 64).status(),
              HasError(absl::StatusCode::kAborted, path.string()));
}

TEST(ChunkCacheTest, EvictsLeastRecentlyUsedChunk) {
  ChunkCache cache(/*capacity_bytes=*/2);
  std::vector<int> decoded_values;
  for (const int value : {1, 2, 1, 3, 1, 2}) {
    const cv::Mat chunk = RequireOk(cache.GetOrDecode({0, 0, value, 0}, /*size_bytes=*/1, [&] {
      decoded_values.push_back(value);
      return cv::Mat(1, 1, CV_8U, cv::Scalar(value));
    }));
    EXPECT_EQ(chunk.at<uchar>(0), value);
  }
  EXPECT_THAT(decoded_values, ElementsAre(1, 2, 3, 2));
}

}  // namespace
}  // namespace slideaug
