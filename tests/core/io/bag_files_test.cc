#include <chrono>

#include "core/io/bags/bag.h"
#include "core/io/bags/synthetic.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

class ChangedBagTest : public testing::TestWithParam<const char*> {
 protected:
  // The time is set back, because two writes may fall within the resolution of file times.
  void SetUp() override {
    RequireOk(WriteBag(GenerateSyntheticBag(20, 8, 0), path_));
    fs::last_write_time(path_, fs::last_write_time(path_) - std::chrono::seconds(10));
    bag_ = RequireOk(ReadBag(path_));
    RequireOk(WriteBag(GenerateSyntheticBag(20, 8, 1), other_path_));
  }

  const Path path_ = CreateTempDirectory() / absl::StrCat("bag.", GetParam());
  const Path other_path_ = CreateTempDirectory() / path_.filename();
  const testing::Matcher<absl::Status> is_changed_ =
      HasError(absl::StatusCode::kAborted, path_.string() + ": the file changed");
  Bag bag_;
};

TEST_P(ChangedBagTest, ReadFailsAfterRewriteInPlace) {
  RequireOk(bag_.features.ReadRows(0, 10));
  RequireOk(WriteFile(path_, {RequireOk(ReadFile(other_path_))}));
  EXPECT_THAT(bag_.features.ReadRows(10, 10).status(), is_changed_);
  bag_ = {};
  EXPECT_EQ(RequireOk(RequireOk(ReadBag(path_)).features.Load()),
            GenerateSyntheticFeatures(20, 8, 1));
}

TEST_P(ChangedBagTest, WriteFailsAfterSourceIsReplaced) {
  bag_.features = StoredArray::FromArray(RequireOk(bag_.features.Load()));
  fs::rename(other_path_, path_);
  EXPECT_THAT(WriteBag(bag_, other_path_), is_changed_);
  EXPECT_TRUE(fs::is_empty(other_path_.parent_path()));
}

INSTANTIATE_TEST_SUITE_P(AllFormats, ChangedBagTest, testing::Values("h5", "pt", "npy", "csv"),
                         [](const auto& test) { return test.param; });

TEST(Hdf5BagTest, RewrittenFileIsNotOpenedWithCachedMetadata) {
  const Path directory = CreateTempDirectory();
  RequireOk(WriteBag(GenerateSyntheticBag(20, 8, 0), directory / "bag.h5"));
  RequireOk(WriteBag(GenerateSyntheticBag(200, 16, 1), directory / "new.h5"));
  const Bag open_bag = RequireOk(ReadBag(directory / "bag.h5"));
  RequireOk(WriteFile(directory / "bag.h5", {RequireOk(ReadFile(directory / "new.h5"))}));
  EXPECT_THAT(ReadBag(directory / "bag.h5").status(),
              HasError(absl::StatusCode::kAborted, "the file changed"));
}

TEST(RandomAccessReaderTest, ReadFailsAfterFileChanges) {
  const Path path = CreateTempDirectory() / "file";
  RequireOk(WriteFile(path, {"old"}));
  const RandomAccessReader reader = RequireOk(RandomAccessReader::FromFile(path));
  RequireOk(WriteFile(path, {"longer"}));
  EXPECT_THAT(reader.ReadAll().status(), HasError(absl::StatusCode::kAborted, "the file changed"));
}

TEST(ListBagsTest, ReportsEverySkippedFileAndKeepsMalformedBags) {
  const Path directory = CreateTempDirectory();
  for (const auto& [name, text] : std::map<std::string, std::string>{
           {"a-named.csv", "f0,f1,f2\n1.5,2,3\n"},
           {"b-empty-cell.csv", "0.5,,2.5\n1.5,2,3\n"},
           {"c.pt", ""},
           {"c.index.npz", ""},
           {".DS_Store", ""},
           {"features.npz", ""},
           {"folds.csv", "fold_0,fold_1\ntrain,test\n"},
           {"means.csv", "slide_id,f0,f1,f2\n7,1.5,2,3\n"},
           {"labels.csv", "slide_id,case_id,label\ns1,0,1\n0,1,2\n3,4,1\n"}})
    RequireOk(WriteFile(directory / name, {text}));
  const FileListing listing = RequireOk(ListBags(directory));
  EXPECT_THAT(listing.paths, ElementsAre(directory / "a-named.csv", directory / "b-empty-cell.csv",
                                         directory / "c.pt"));
  EXPECT_EQ(listing.skipped_files.size(), 4);
  for (const std::string_view name : {"features.npz", "folds.csv", "labels.csv", "means.csv"})
    EXPECT_THAT(listing.DescribeSkippedFiles(), HasSubstr((directory / name).string()));
}

absl::StatusOr<Array> LoadCsvText(std::string_view text) {
  const Path path = CreateTempDirectory() / "bag.csv";
  RequireOk(WriteFile(path, {text}));
  ABSL_ASSIGN_OR_RETURN(const Bag bag, ReadBag(path));
  return bag.features.Load();
}

TEST(CsvBagTest, ReadsHeadersAndIndicesOfCommonWriters) {
  const Array expected =
      FloatArray({3, 4}, std::array{.5F, 1.F, 2.F, 3.F, 4.F, 5.F, 6.F, 7.F, 8.F, 9.F, 10.F, -11.F});
  for (const std::string_view text : {
           "feat_0,feat_1,feat_2,feat_3\n.5,1,2,3.0\n4,5,6,7\n8,9,10,-11\n",
           "x,f3,f0,f1,f2,note\n9.5,3,.5,1,2,a\n9,7,4,5,6,\n9,-11,8,9,10,c\n",
           "1,2,3,4\n.5,1,2,3\n4,5,6,7\n8,9,10,-11\n",
           "\"\",\"V1\",\"V2\",\"V3\",\"V4\"\n\"1\",.5,1,2,3\n\"2\",4,5,6,7\n\"3\",8,9,10,-11\n",
           "Unnamed: 0,0,1,2,3\n7,.5,1,2,3\n8,4,5,6,7\n9,8,9,10,-11\n",
           "0,.5,1,2,3\n1,4,5,6,7\n2,8,9,10,-11\n",
           "# slide 7\n5e-01 1e+00 2e+00 3e+00\n4 5 6 7\n8 9 10 -11\n",
           "sep=;\n0;1;2;3\n0,5;1;2;3\n4;5;6;7\n8;9;10;-11\n",
       })
    EXPECT_EQ(RequireOk(LoadCsvText(text)), expected) << text;
}

TEST(CsvBagTest, RejectsDamagedHeader) {
  EXPECT_THAT(LoadCsvText("0,1,3,4\n.5,1,2,3\n").status(),
              HasInvalidArgumentError("line 1: the header's column numbers are not consecutive"));
  EXPECT_THAT(LoadCsvText(",1,2,3,4\n.5,1,2,3,4\n").status(),
              HasInvalidArgumentError("line 1: column 1 has fractional values"));
  EXPECT_THAT(LoadCsvText("0,1,2,\n1,2,3,.5\n").status(),
              HasInvalidArgumentError("line 1: column 4 has fractional values"));
  EXPECT_THAT(LoadCsvText("0,1,2,3\n.5,1,2,3\n0,1,2,3\n.5,1,2,3\n").status(),
              HasInvalidArgumentError("line 3: repeats the header"));
}

TEST(CsvBagTest, PreservesHeaderAndOtherColumns) {
  const Path directory = CreateTempDirectory();
  const std::string text = "\"\";f3;f1;note;f2\na;1.5;2;\"b;c\";3\n";
  RequireOk(WriteFile(directory / "input.csv", {text}));
  RequireOk(WriteBag(RequireOk(ReadBag(directory / "input.csv")), directory / "output.csv"));
  EXPECT_EQ(RequireOk(ReadFile(directory / "output.csv")), text);
}

}  // namespace
}  // namespace slideaug
