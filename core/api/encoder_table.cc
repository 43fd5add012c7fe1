#include "core/api/encoder_table.h"

namespace slideaug {
namespace {

using enum EncoderFormat;
using enum EncoderOutput;
using enum EncoderPreprocessing::Filter;

constexpr InputNormalization kOpenAi = {{0.48145466F, 0.4578275F, 0.40821073F},
                                        {0.26862954F, 0.26130258F, 0.27577711F}};
constexpr InputNormalization kInception = {{0.5F, 0.5F, 0.5F}, {0.5F, 0.5F, 0.5F}};
constexpr InputNormalization kHOptimus = {{0.707223F, 0.578729F, 0.703617F},
                                          {0.211883F, 0.230117F, 0.177517F}};
constexpr InputNormalization kHibou = {{0.7068F, 0.5755F, 0.722F}, {0.195F, 0.2316F, 0.1816F}};
constexpr InputNormalization kGenBio = {{0.697F, 0.575F, 0.728F}, {0.188F, 0.24F, 0.187F}};

constexpr EncoderPreprocessing kWholeBilinear = {kBilinear};
constexpr EncoderPreprocessing kWholeBicubic = {kBicubic};
constexpr EncoderPreprocessing kCroppedBilinear = {kBilinear, 224};
constexpr EncoderPreprocessing kGigaPathInput = {kBicubic, 256};
constexpr EncoderPreprocessing kHOptimusInput = {kBilinear, 0, 224, kHOptimus};
constexpr EncoderPreprocessing kKaikoInput = {kBilinear, 224, 224, kInception};
constexpr EncoderPreprocessing kMuskInput = {kBicubic, 384, 384, kInception};

constexpr TileGeometry k224At20x = {224, 0.5};
constexpr TileGeometry k256At20x = {256, 0.5};
constexpr TileGeometry k384At20x = {384, 0.5};
constexpr TileGeometry k512At20x = {512, 0.5};
constexpr TileGeometry k256At10x = {256, 1.0};

// clang-format off
constexpr auto kEncoderTable = std::to_array<EncoderEntry>({
    {.name = "uni_v1", .trident_name = "uni_v1", .stamp_name = "uni", .clam_name = "uni_v1",
     .alias = "mahmood-uni",
     .repository = "MahmoodLab/uni", .head_count = 16, .feature_width = 1024,
     .preprocessing = kCroppedBilinear, .geometry = k256At20x},
    {.name = "uni_v2", .trident_name = "uni_v2", .stamp_name = "uni2",
     .repository = "MahmoodLab/UNI2-h", .head_count = 24, .feature_width = 1536,
     .preprocessing = kCroppedBilinear, .geometry = k256At20x},
    {.name = "conch_v1", .trident_name = "conch_v1", .stamp_name = "conch", .alias = "mahmood-conch",
     .repository = "MahmoodLab/conch", .weights_file_name = "pytorch_model.bin",
     .head_count = 12, .output = kConchPooling, .feature_width = 512,
     .preprocessing = {{kBicubic, 448, 448, kOpenAi}}, .geometry = k512At20x},
    {.name = "conch_v1-224", .clam_name = "conch_v1",
     .repository = "MahmoodLab/conch", .weights_file_name = "pytorch_model.bin", .is_variant = true,
     .head_count = 12, .output = kConchPooling, .feature_width = 512,
     .preprocessing = {{kBilinear, 0, 224, kOpenAi}}},
    {.name = "conch_v15", .trident_name = "conch_v15", .stamp_name = "conch1_5",
     .clam_name = "conch_v1_5",
     .repository = "MahmoodLab/conchv1_5", .weights_file_name = "pytorch_model_vision.bin",
     .head_count = 16, .output = kConch15Pooling, .feature_width = 768,
     .preprocessing = {{kBilinear, 448, 448}}, .geometry = k512At20x},
    {.name = "virchow", .trident_name = "virchow", .stamp_name = "virchow-full",
     .repository = "paige-ai/Virchow",
     .head_count = 16, .output = kClassTokenAndPatchMean, .feature_width = 2560,
     .preprocessing = kWholeBicubic, .geometry = k224At20x},
    {.name = "virchow-cls", .stamp_name = "virchow",
     .repository = "paige-ai/Virchow", .is_variant = true, .head_count = 16, .feature_width = 1280,
     .preprocessing = kWholeBicubic, .geometry = k224At20x},
    {.name = "virchow2", .trident_name = "virchow2",
     .repository = "paige-ai/Virchow2",
     .head_count = 16, .output = kClassTokenAndPatchMean, .feature_width = 2560,
     .preprocessing = kWholeBicubic, .geometry = k224At20x},
    {.name = "virchow2-cls", .trident_name = "virchow2-cls", .stamp_name = "virchow2",
     .repository = "paige-ai/Virchow2", .is_variant = true, .head_count = 16, .feature_width = 1280,
     .preprocessing = kWholeBicubic, .geometry = k224At20x},
    {.name = "gigapath", .trident_name = "gigapath", .stamp_name = "gigapath",
     .repository = "prov-gigapath/prov-gigapath", .head_count = 24, .feature_width = 1536,
     .preprocessing = kGigaPathInput, .geometry = k256At20x},
    {.name = "gigapath-flash", .trident_name = "gigapath-flash",
     .repository = "prov-gigapath/prov-gigapath-flash", .weights_file_name = "pytorch_model.bin",
     .head_count = 6, .feature_width = 384, .preprocessing = kGigaPathInput, .geometry = k256At20x},
    {.name = "hoptimus0", .trident_name = "hoptimus0", .stamp_name = "h-optimus-0",
     .repository = "bioptimus/H-optimus-0", .head_count = 24, .feature_width = 1536,
     .preprocessing = kHOptimusInput, .geometry = k224At20x},
    {.name = "hoptimus1", .trident_name = "hoptimus1", .stamp_name = "h-optimus-1",
     .repository = "bioptimus/H-optimus-1", .head_count = 24, .feature_width = 1536,
     .preprocessing = kHOptimusInput, .geometry = k224At20x},
    {.name = "h0-mini", .trident_name = "h0-mini",
     .repository = "bioptimus/H0-mini", .head_count = 12, .feature_width = 768,
     .geometry = k224At20x},
    {.name = "h0-mini-full",
     .repository = "bioptimus/H0-mini", .is_variant = true,
     .head_count = 12, .output = kClassTokenAndPatchMean, .feature_width = 1536,
     .geometry = k224At20x},
    {.name = "phikon", .trident_name = "phikon",
     .repository = "owkin/phikon", .format = kTransformers, .feature_width = 768,
     .preprocessing = kWholeBilinear, .geometry = k224At20x},
    {.name = "phikon_v2", .trident_name = "phikon_v2",
     .repository = "owkin/phikon-v2", .format = kTransformers, .feature_width = 1024,
     .preprocessing = kCroppedBilinear, .geometry = k224At20x},
    {.name = "hibou_l", .trident_name = "hibou_l",
     .repository = "histai/hibou-L", .format = kTransformers, .feature_width = 1024,
     .preprocessing = {{kBicubic, 0, 224, kHibou}}, .geometry = k224At20x},
    {.name = "midnight12k", .trident_name = "midnight12k",
     .repository = "kaiko-ai/midnight", .format = kTransformers, .feature_width = 1536,
     .preprocessing = kKaikoInput, .geometry = k224At20x},
    {.name = "midnight12k-full",
     .repository = "kaiko-ai/midnight", .is_variant = true,
     .format = kTransformers, .output = kClassTokenAndPatchMean, .feature_width = 3072,
     .preprocessing = kKaikoInput, .geometry = k224At20x},
    {.name = "openmidnight", .trident_name = "openmidnight",
     .repository = "SophontAI/OpenMidnight", .weights_file_name = "teacher_checkpoint_load.pt",
     .head_count = 24, .feature_width = 1536,
     .preprocessing = kWholeBilinear, .geometry = k224At20x},
    {.name = "gpfm", .trident_name = "gpfm",
     .repository = "majiabo/GPFM", .weights_file_name = "GPFM.pth",
     .head_count = 16, .feature_width = 1024,
     .preprocessing = kWholeBicubic, .geometry = k224At20x},
    {.name = "kaiko-vits8", .trident_name = "kaiko-vits8",
     .repository = "1aurent/vit_small_patch8_224.kaiko_ai_towards_large_pathology_fms",
     .head_count = 6, .feature_width = 384, .preprocessing = kKaikoInput, .geometry = k256At20x},
    {.name = "kaiko-vits16", .trident_name = "kaiko-vits16",
     .repository = "1aurent/vit_small_patch16_224.kaiko_ai_towards_large_pathology_fms",
     .head_count = 6, .feature_width = 384, .preprocessing = kKaikoInput, .geometry = k256At20x},
    {.name = "kaiko-vitb8", .trident_name = "kaiko-vitb8",
     .repository = "1aurent/vit_base_patch8_224.kaiko_ai_towards_large_pathology_fms",
     .head_count = 12, .feature_width = 768, .preprocessing = kKaikoInput, .geometry = k256At20x},
    {.name = "kaiko-vitb16", .trident_name = "kaiko-vitb16",
     .repository = "1aurent/vit_base_patch16_224.kaiko_ai_towards_large_pathology_fms",
     .head_count = 12, .feature_width = 768, .preprocessing = kKaikoInput, .geometry = k256At20x},
    {.name = "kaiko-vitl14", .trident_name = "kaiko-vitl14",
     .repository = "1aurent/vit_large_patch14_reg4_dinov2.kaiko_ai_towards_large_pathology_fms",
     .head_count = 16, .feature_width = 1024, .preprocessing = kKaikoInput, .geometry = k256At20x},
    {.name = "lunit-vits8", .trident_name = "lunit-vits8", .alias = "lunit",
     .repository = "1aurent/vit_small_patch8_224.lunit_dino", .head_count = 6, .feature_width = 384,
     .geometry = k224At20x},
    {.name = "keep", .trident_name = "keep", .stamp_name = "keep",
     .repository = "Astaxanthin/KEEP",
     .head_count = 16, .output = kKeepProjection, .feature_width = 768,
     .preprocessing = {{kBicubic, 224}}, .geometry = k256At20x},
    {.name = "plip", .trident_name = "plip",
     .repository = "vinid/plip", .format = kTransformers, .feature_width = 768,
     .preprocessing = {{kBicubic, 224, 224, kOpenAi}}, .geometry = k224At20x},
    {.name = "plip-projected", .stamp_name = "plip",
     .repository = "vinid/plip", .is_variant = true,
     .format = kTransformers, .output = kClipProjection, .feature_width = 512,
     .preprocessing = {{kBilinear, 0, 224, kOpenAi}}, .geometry = k224At20x},
    {.name = "mstar", .stamp_name = "mstar",
     .repository = "Wangyh/mSTAR", .head_count = 16, .feature_width = 1024,
     .preprocessing = kWholeBilinear},
    {.name = "red-dino", .stamp_name = "red-dino",
     .repository = "Snarcy/RedDino-large", .head_count = 16, .feature_width = 1024,
     .preprocessing = kWholeBilinear},
    {.name = "dino-bloom", .stamp_name = "dino-bloom", .alias = "DinoBloom-S",
     .head_count = 6, .feature_width = 384, .preprocessing = kWholeBilinear},
    {.name = "resnet50_trunc", .trident_name = "resnet50", .clam_name = "resnet50_trunc",
     .repository = "timm/resnet50.tv_in1k", .is_variant = true,
     .output = kResNetStage3Mean, .feature_width = 1024,
     .preprocessing = kCroppedBilinear, .geometry = k256At20x},

    {.name = "ctranspath", .trident_name = "ctranspath", .stamp_name = "chief-ctranspath",
     .format = kProgram, .feature_width = 768,
     .preprocessing = kWholeBilinear, .geometry = k256At10x},
    {.name = "ctranspath-original", .stamp_name = "ctranspath",
     .format = kProgram, .feature_width = 768,
     .preprocessing = kCroppedBilinear, .geometry = k256At10x},
    {.name = "musk", .trident_name = "musk",
     .repository = "xiangjx/musk", .format = kProgram, .feature_width = 1024,
     .preprocessing = kMuskInput, .geometry = k384At20x},
    {.name = "musk-multiscale", .stamp_name = "musk",
     .repository = "xiangjx/musk", .is_variant = true, .format = kProgram,
     .preprocessing = kMuskInput, .geometry = k384At20x},
    {.name = "phaet", .trident_name = "phaet",
     .repository = "wearewaiv/phaet", .format = kProgram,
     .preprocessing = kCroppedBilinear, .geometry = k224At20x},
    {.name = "mascaret", .trident_name = "mascaret",
     .repository = "wearewaiv/mascaret", .format = kProgram,
     .preprocessing = kKaikoInput, .geometry = k224At20x},
    {.name = "mettle-1.5", .trident_name = "mettle-1.5",
     .repository = "slideflow-labs/mettle-1.5", .format = kProgram,
     .preprocessing = {{kBicubic, 0, 224, kHOptimus}}, .geometry = k224At20x},
    {.name = "genbio-pathfm", .trident_name = "genbio-pathfm",
     .repository = "genbio-ai/genbio-pathfm", .format = kProgram, .feature_width = 4608,
     .preprocessing = {{kBilinear, 0, 224, kGenBio}}, .geometry = k224At20x},
    {.name = "gemma4-e4b", .trident_name = "gemma4-e4b",
     .repository = "google/gemma-4-E4B", .format = kProgram, .feature_width = 768,
     .geometry = k224At20x},
    {.name = "gemma4-26b", .trident_name = "gemma4-26b",
     .repository = "google/gemma-4-26B-A4B", .format = kProgram, .feature_width = 1152,
     .geometry = k224At20x},
    {.name = "ticon", .stamp_name = "ticon", .format = kProgram, .preprocessing = kHOptimusInput},
});
// clang-format on

}  // namespace

std::span<const EncoderEntry> GetEncoderTable() { return kEncoderTable; }

std::vector<std::string_view> GetWeightFileNames(const EncoderEntry* entry) {
  std::vector<std::string_view> file_names(std::from_range, kWeightFileNames);
  if (entry != nullptr && !entry->weights_file_name.empty()) {
    std::erase(file_names, entry->weights_file_name);
    file_names.insert(file_names.begin(), entry->weights_file_name);
  }
  return file_names;
}

}  // namespace slideaug
