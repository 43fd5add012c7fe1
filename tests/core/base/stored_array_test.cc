#include "core/base/stored_array.h"

#include <numeric>
#include <random>

#include "core/base/spooled_writer.h"
#include "core/io/weights/latin1.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

std::string GenerateRandomBytes(size_t byte_count, std::mt19937& generator) {
  std::string bytes(byte_count, '\0');
  for (char& byte : bytes) byte = static_cast<char>(generator());
  return bytes;
}

// Checks the entire contents, random ranges and an out-of-bounds range.
void ExpectContentsEqual(const RandomAccessReader& reader, const std::string& expected,
                         std::mt19937& generator) {
  ASSERT_EQ(reader.size(), expected.size());
  EXPECT_TRUE(RequireOk(reader.ReadAll()) == expected);
  for (int trial = 0; trial < 20; ++trial) {
    const size_t offset = generator() % expected.size();
    const size_t byte_count = generator() % (expected.size() - offset + 1);
    EXPECT_TRUE(RequireOk(reader.Read(offset, byte_count)) == expected.substr(offset, byte_count));
  }
  EXPECT_THAT(reader.Read(1, reader.size()).status(), HasInvalidArgumentError("truncated"));
}

TEST(ByteSizeTest, RejectsOverflowAndNegativeDimensions) {
  EXPECT_FALSE(ByteSize(DType::kFloat32, std::array{int64_t{1} << 40, int64_t{1} << 40}).ok());
  EXPECT_FALSE(ByteSize(DType::kFloat32, std::array<int64_t, 2>{-1, -1}).ok());
}

TEST(GatherArrayTest, AppliesStridesAndChecksBounds) {
  std::mt19937 generator(0);
  const auto sample_index = [&](int upper_bound) {
    return static_cast<int64_t>(generator() % upper_bound);
  };
  std::vector<float> values(60);
  std::iota(values.begin(), values.end(), 0.F);
  for (int trial = 0; trial < 500; ++trial) {
    const ArrayLayout layout{DType::kFloat32,
                             {1 + sample_index(5), 1 + sample_index(5)},
                             {sample_index(12), sample_index(12)},
                             sample_index(20)};
    std::vector<float> expected(layout.shape[0] * layout.shape[1]);
    for (int64_t i = 0; i < std::ssize(expected); ++i) {
      const auto [row, column] = std::div(i, layout.shape[1]);
      expected[i] =
          static_cast<float>(layout.offset + row * layout.strides[0] + column * layout.strides[1]);
    }
    const absl::StatusOr<StoredArray> array =
        GatherArray(layout, RandomAccessReader(FloatArray({60}, values).bytes));
    ASSERT_EQ(array.ok(), expected.back() < 60);
    if (array.ok()) {
      EXPECT_EQ(array->Load().value(), FloatArray(layout.shape, expected));
    }
  }
}

TEST(GatherArrayTest, PartialReadsMatchDirectIndexing) {
  std::mt19937 generator(0);
  const std::string buffer = GenerateRandomBytes(8 << 20, generator);
  const RandomAccessReader buffer_reader(buffer);
  for (int trial = 0; trial < 200; ++trial) {
    ArrayLayout layout{.dtype = DType::kInt16, .offset = static_cast<int64_t>(generator() % 1000)};
    for (int axis = 0; axis < 3; ++axis) {
      layout.shape.push_back(1 + generator() % 12);
      layout.strides.push_back(generator() % (generator() % 2 == 0 ? 4 : 100'000));
    }
    std::string expected;
    for (int64_t i = 0; i < layout.shape[0] * layout.shape[1] * layout.shape[2]; ++i) {
      const int64_t element_index = layout.offset + i % layout.shape[2] * layout.strides[2] +
                                    i / layout.shape[2] % layout.shape[1] * layout.strides[1] +
                                    i / layout.shape[2] / layout.shape[1] * layout.strides[0];
      expected.append(buffer, 2 * element_index, 2);
    }
    ExpectContentsEqual(RequireOk(GatherArray(layout, buffer_reader)).bytes, expected, generator);
  }
}

TEST(RandomAccessReaderTest, RoundTripsThroughSpoolingAndLatin1Conversion) {
  std::mt19937 generator(0);
  const Path directory = CreateTempDirectory();
  SpooledWriter writer(directory / "bag.h5");
  std::string expected;
  while (expected.size() < 5 << 20) {
    const std::string block = GenerateRandomBytes(generator() % 300'000, generator);
    RequireOk(writer.Append(block));
    expected += block;
  }
  const RandomAccessReader reader = std::move(writer).Finish();
  EXPECT_TRUE(std::filesystem::is_empty(directory));
  ExpectContentsEqual(reader, expected, generator);
  ExpectContentsEqual(RequireOk(ConvertUtf8ToLatin1(RequireOk(ConvertLatin1ToUtf8(reader)))),
                      expected, generator);
  EXPECT_EQ(RequireOk(RequireOk(ConvertLatin1ToUtf8(RandomAccessReader("a\xE9"))).ReadAll()),
            "a\xC3\xA9");
}

}  // namespace
}  // namespace slideaug
