#include "core/api/encoder_names.h"

#include <gtest/gtest.h>

#include "core/api/encoder_table.h"

namespace slideaug {
namespace {

TEST(EncoderNamesTest, RecordedNamesOfOneEncoderAreEqual) {
  for (const char* name : {"uni", "UNI", "MahmoodLab/UNI", "mahmood-uni", "mahmood-uni-02627079"})
    EXPECT_TRUE(CanNameSameEncoder(name, "uni_v1")) << name;
  EXPECT_TRUE(CanNameSameEncoder("resnet50_trunc", "resnet50"));
  EXPECT_TRUE(CanNameSameEncoder("timm/resnet50.a1_in1k", "resnet50"));
  EXPECT_TRUE(CanNameSameEncoder("virchow2", "virchow2-cls"));
}

TEST(EncoderNamesTest, OtherPreprocessingIsAnotherEncoder) {
  EXPECT_FALSE(CanNameSameEncoder("conch_v1", "conch_v1-224"));
  EXPECT_FALSE(CanNameSameEncoder("gigapath", "prov-gigapath/prov-gigapath"));
  EXPECT_FALSE(CanNameSameEncoder("gigapath", "prov-gigapath"));
  EXPECT_FALSE(CanNameSameEncoder("resnet50_trunc", "timm/resnet50.tv_in1k"));
  EXPECT_FALSE(CanNameSameEncoder("mine", "yours"));
}

TEST(EncoderNamesTest, EntriesOfEqualWidthAreDistinguished) {
  for (const EncoderEntry& first : GetEncoderTable()) {
    for (const EncoderEntry& second : GetEncoderTable()) {
      // Trident and STAMP both record `ctranspath`, for different weights.
      if (first.feature_width != second.feature_width || first.name.starts_with("ctranspath"))
        continue;
      EXPECT_EQ(CanNameSameEncoder(first.name, second.name), &first == &second)
          << first.name << " and " << second.name;
    }
  }
}

TEST(EncoderNamesTest, WidthSelectsTheEncoderOfABag) {
  EXPECT_EQ(InferEncoderName("virchow2", 2560), "virchow2");
  EXPECT_EQ(InferEncoderName("virchow2", 1280), "virchow2-cls");
  EXPECT_EQ(InferEncoderName("midnight12k", 3072), "midnight12k-full");
  EXPECT_EQ(InferEncoderName("resnet50", 1024), "resnet50_trunc");
  EXPECT_EQ(InferEncoderName("resnet50", 2048), "resnet50");
  EXPECT_EQ(InferEncoderName("prov-gigapath/prov-gigapath", 1536),
            "generic:prov-gigapath/prov-gigapath");
  EXPECT_EQ(InferEncoderName("lab/model", 7), "lab/model");
}

TEST(EncoderNamesTest, HubNameHasAnOwnerAndATag) {
  EXPECT_EQ(ResolveHubName("resnet18"), "timm/resnet18.a1_in1k");
  EXPECT_EQ(ResolveHubName("hf_hub:lab/resnet18"), "lab/resnet18");
  for (const char* name : {"", "a/b/c", "../a", "/a", "a b", "lab/weights.pth"})
    EXPECT_EQ(ResolveHubName(name), "") << name;
}

}  // namespace
}  // namespace slideaug
