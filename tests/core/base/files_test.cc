#include "core/base/files.h"

#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

TEST(WriteAtomicallyTest, FailurePreservesFileAndRemovesTemporaryFile) {
  const Path path = CreateTempDirectory() / "file";
  RequireOk(WriteFile(path, {"original"}));
  const absl::Status status = WriteAtomically(path, [](const Path& temporary_path) {
    RequireOk(WriteFile(temporary_path, {"incomplete"}));
    return absl::DataLossError("the disk is full");
  });
  EXPECT_THAT(status, HasError(absl::StatusCode::kDataLoss, path.string()));
  EXPECT_EQ(RequireOk(ReadFile(path)), "original");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(path.parent_path()), {}), 1);
}

}  // namespace
}  // namespace slideaug
