#include "core/base/output_writer.h"

#include <sys/xattr.h>

#include <algorithm>

#include "core/base/parallel.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::IsEmpty;

std::vector<std::string> ListNames(const Path& directory) {
  std::vector<std::string> names;
  for (const Path& path : fs::recursive_directory_iterator(directory))
    names.push_back(path.lexically_relative(directory));
  std::ranges::sort(names);
  return names;
}

absl::Status WriteText(const OutputWriter& writer, const Path& path, std::string_view text,
                       const OutputOrigin& origin = {}) {
  return writer.Write(path, origin, [&](const Path& staged_path) {
    return WriteAtomically(staged_path,
                           [&](const Path& nested_path) { return WriteFile(nested_path, {text}); });
  });
}

class OutputWriterTest : public testing::Test {
 protected:
  absl::Status RunCommand(std::string_view text, const OutputOrigin& origin = {},
                          const OutputOptions& options = {}) const {
    ABSL_ASSIGN_OR_RETURN(const OutputWriter writer, OutputWriter::LockFile(path_, options));
    return WriteText(writer, path_, text, origin);
  }
  std::string ReadOutput() const { return RequireOk(ReadFile(path_)); }

  const testing::Matcher<absl::Status> is_refused_ =
      HasError(absl::StatusCode::kAlreadyExists, "--overwrite");
  const Path directory_ = CreateTempDirectory();
  const Path path_ = directory_ / "out.npy";
};

TEST_F(OutputWriterTest, ReplacesOnlyUnmodifiedFileOfSameCommand) {
  if (setxattr(directory_.c_str(), "user.test", "", 0, 0) != 0)
    GTEST_SKIP() << "the temporary directory has no extended attributes";
  RequireOk(RunCommand("first", {"command"}));
  RequireOk(RunCommand("second", {"command"}));
  EXPECT_THAT(RunCommand("third", {"other command"}), is_refused_);
  EXPECT_EQ(ReadOutput(), "second");
  RequireOk(WriteFile(path_, {"edited in place"}));
  EXPECT_THAT(RunCommand("third", {"command"}), is_refused_);
  EXPECT_EQ(ReadOutput(), "edited in place");
  EXPECT_THAT(ListNames(directory_), ElementsAre("out.npy"));
}

TEST_F(OutputWriterTest, FileWithoutRecordNeedsEqualBytesOrMetadataOrOverwrite) {
  RequireOk(WriteFile(path_, {"old"}));
  RequireOk(RunCommand("old", {"command"}));
  EXPECT_THAT(RunCommand("new", {"command"}), is_refused_);
  const auto is_old = [](const Path& path) { return RequireOk(ReadFile(path)) == "old"; };
  RequireOk(RunCommand("new", {.has_matching_metadata = is_old}));
  EXPECT_THAT(RunCommand("newer", {.has_matching_metadata = is_old}), is_refused_);
  RequireOk(RunCommand("newest", {}, {.overwrite = true}));
  EXPECT_EQ(ReadOutput(), "newest");
}

TEST_F(OutputWriterTest, NeverReplacesInputOrDirectory) {
  RequireOk(WriteFile(path_, {"input"}));
  fs::create_symlink(path_, directory_ / "link");
  EXPECT_THAT(RunCommand("new", {}, {.overwrite = true, .input_paths = {directory_ / "link"}}),
              HasInvalidArgumentError("would overwrite the input"));
  EXPECT_EQ(ReadOutput(), "input");
  fs::remove(path_);
  fs::create_directory(path_);
  EXPECT_THAT(RunCommand("new", {}, {.overwrite = true}),
              HasInvalidArgumentError("not a regular file"));
}

TEST_F(OutputWriterTest, LockRefusesOnlyTheSameOutput) {
  const auto is_locked = HasError(absl::StatusCode::kAborted, "another run");
  {
    const OutputWriter file_writer = RequireOk(OutputWriter::LockFile(path_, {}));
    const OutputWriter directory_writer =
        RequireOk(OutputWriter::LockDirectory(directory_ / "run", {}));
    EXPECT_THAT(RunCommand("new", {}, {.overwrite = true}), is_locked);
    EXPECT_THAT(OutputWriter::LockDirectory(directory_ / "run/", {}).status(), is_locked);
    RequireOk(OutputWriter::LockFile(directory_ / "other.npy", {}));
    RequireOk(WriteText(file_writer, path_, "new"));
  }
  RequireOk(RunCommand("new"));
  EXPECT_THAT(ListNames(directory_), ElementsAre("out.npy"));
}

TEST_F(OutputWriterTest, FailureNamesFinalPathAndLeavesNothing) {
  const Path path = directory_ / "new/nested/bag.pt";
  const absl::Status status =
      RequireOk(OutputWriter::LockFile(path, {})).Write(path, {}, [](const Path& staged_path) {
        RequireOk(WriteFile(staged_path, {"incomplete"}));
        return absl::DataLossError(staged_path.string() + ": the disk is full");
      });
  EXPECT_EQ(status, absl::DataLossError(path.string() + ": the disk is full"));
  EXPECT_THAT(ListNames(directory_), IsEmpty());
}

TEST_F(OutputWriterTest, ConflictingSidecarFilePreventsAllFiles) {
  const auto write_with_sidecar = [&](std::string_view text) {
    return RequireOk(OutputWriter::LockFile(path_, {})).Write(path_, {}, [&](const Path& path) {
      RequireOk(WriteFile(path.parent_path() / "config.json", {text}));
      return WriteFile(path, {"bag"});
    });
  };
  RequireOk(WriteFile(directory_ / "config.json", {"encoder a"}));
  EXPECT_THAT(write_with_sidecar("encoder b"), is_refused_);
  EXPECT_THAT(ListNames(directory_), ElementsAre("config.json"));
  fs::remove(directory_ / "config.json");
  RequireOk(write_with_sidecar("encoder b"));
  EXPECT_THAT(ListNames(directory_), ElementsAre("config.json", "out.npy"));
}

TEST_F(OutputWriterTest, WritesFromManyThreads) {
  constexpr int kFileCount = 60;
  const auto get_path = [&](int64_t index) {
    return directory_ / absl::StrCat(index % 3, "/", index / 3);
  };
  {
    const OutputWriter writer = RequireOk(OutputWriter::LockDirectory(directory_, {}));
    RequireOk(ParallelFor(kFileCount, 8, [&](int64_t index) {
      return WriteText(writer, get_path(index), absl::StrCat(index));
    }));
  }
  for (int index = 0; index < kFileCount; ++index)
    EXPECT_EQ(RequireOk(ReadFile(get_path(index))), absl::StrCat(index));
  EXPECT_EQ(ListNames(directory_).size(), kFileCount + 3);
}

}  // namespace
}  // namespace slideaug
