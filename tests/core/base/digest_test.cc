#include "core/base/digest.h"

#include <array>
#include <random>
#include <set>

#include "absl/time/clock.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

TEST(DigestTest, MatchesReferenceImplementation) {
  // xxhash.xxh3_128_hexdigest(struct.pack("<Q", 3) + b"abc" + struct.pack("<Q", 2) + b"12")
  EXPECT_EQ(ComputeDigest("abc", 12), "06561b50162f4eb1791d8e8eaae25901");
}

TEST(DigestTest, DistinguishesFieldBoundariesAndNearbyNumbers) {
  EXPECT_NE(ComputeDigest("ab", "c"), ComputeDigest("a", "bc"));
  EXPECT_NE(ComputeDigest(0.4), ComputeDigest(0.4 + 1e-12));
}

TEST(FileDigestTest, DependsOnEveryByteAndNotOnTheName) {
  const Path directory = CreateTempDirectory();
  std::string contents(9 << 20, 'x');
  RequireOk(WriteFile(directory / "original", {contents}));
  const std::string digest = RequireOk(ComputeFileDigest(directory / "original"));
  EXPECT_EQ(digest, ComputeDigest(contents));
  std::mt19937 generator(0);
  for (const size_t index : {size_t{0}, generator() % contents.size(), contents.size() - 1}) {
    contents[index] = 'y';
    RequireOk(WriteFile(directory / "changed", {contents}));
    EXPECT_NE(RequireOk(ComputeFileDigest(directory / "changed")), digest) << index;
    contents[index] = 'x';
  }
}

TEST(FileKeyTest, CoversEveryFileAndBothEndsOfALargeFile) {
  const Path directory = CreateTempDirectory();
  const std::array paths = {directory / "index", directory / "pixels"};
  const std::string padding(9 << 20, 'x');
  std::set<std::string> keys;
  for (const std::string_view parts : {"aaa", "baa", "aba", "aab", "aaa"}) {
    RequireOk(WriteFile(paths[0], {parts.substr(0, 1)}));
    RequireOk(WriteFile(paths[1], {parts.substr(1, 1), padding, parts.substr(2)}));
    keys.insert(RequireOk(DeriveFileKey(paths)));
  }
  EXPECT_EQ(keys.size(), 4);
}

TEST(CachedDigestTest, RecomputesChangedAndRecentFiles) {
  int call_count = 0;
  const auto get_digest = [&](FileVersion version) {
    return RequireOk(
        ComputeCachedDigest("test", {&version, 1}, [&] { return absl::StrCat(++call_count); }));
  };
  EXPECT_EQ(get_digest({.status_change_time_ns = 1}), "1");
  EXPECT_EQ(get_digest({.status_change_time_ns = 1}), "1");
  EXPECT_EQ(get_digest({.status_change_time_ns = 2}), "2");
  const FileVersion recent_version{.status_change_time_ns =
                                       absl::ToUnixNanos(absl::Now() + absl::Minutes(1))};
  EXPECT_EQ(get_digest(recent_version), "3");
  EXPECT_EQ(get_digest(recent_version), "4");
}

}  // namespace
}  // namespace slideaug
