#pragma once

#include <CLI/CLI.hpp>
#include <vector>

#include "cli/commands.h"

// Flag groups that several commands share. Every bound variable must outlive `app`. Functions that
// return flags do so for the caller to add constraints.

namespace slideaug {

inline constexpr const char* kEncoderSourceHelp =
    "a name that `slideaug encoders` lists, NAME=PATH for its local weights, resnet18, resnet50, "
    "regnetx_004, the Hugging Face name of a timm or transformers model, a weights file, a "
    "directory with weights and config.json, or a .pt2 file from torch.export";

// Accepts a byte count with an optional unit, such as 8GiB.
CLI::Option* AddByteSizeFlag(CLI::App& app, const std::string& name, int64_t& byte_count,
                             const std::string& help);

// The flags of AddEngineFlags except --device and --threads.
std::vector<CLI::Option*> AddInferenceFlags(CLI::App& app, EngineOptions& engine,
                                            int64_t& gpu_memory_bytes);
std::vector<CLI::Option*> AddEngineFlags(CLI::App& app, EngineOptions& engine,
                                         int64_t& gpu_memory_bytes);
void AddBackendFlags(CLI::App& app, BackendArgs& args, const std::string& model_help);
// Must follow AddBackendFlags and, if the command has them, AddSlideFlags.
void AddRemoteInputFlags(CLI::App& app, RemoteInputArgs& args);
void AddSlideFlags(CLI::App& app, SlideArgs& args);
// The part of AddSlideFlags that applies to saved coordinates. Returns --coords.
CLI::Option* AddSavedGridFlags(CLI::App& app, SlideArgs& args);
void AddStyleFlags(CLI::App& app, StyleArgs& args);
std::vector<CLI::Option*> AddEncoderInputFlags(CLI::App& app, EncoderConfig& encoder);
void AddRandomnessFlags(CLI::App& app, Randomness& randomness);
void AddDiffusionFlags(CLI::App& app, BagOptions& options);
void AddContentSizeFlag(CLI::App& app, TileOptions& options);
void AddTrainingFlags(CLI::App& app, Path& model_path, TrainingOptions& options);
void AddStyleTrainingFlags(CLI::App& app, StyleTrainingConfig& config);

}  // namespace slideaug
