#pragma once

#include <CLI/CLI.hpp>

#include "cli/commands.h"
#include "cli/import_histaug.h"
#include "cli/serve.h"
#include "cli/study.h"

// Each function binds the flags of one command to `args`, which must outlive `app`.

namespace slideaug {

void AddServeFlags(CLI::App& app, ServeArgs& args);
void AddInspectFlags(CLI::App& app, InspectArgs& args);
void AddBenchFlags(CLI::App& app, BenchArgs& args);
void AddDemoFlags(CLI::App& app, DemoArgs& args);
void AddAugmentFlags(CLI::App& app, AugmentArgs& args);
void AddTrainDenoiserFlags(CLI::App& app, TrainDenoiserArgs& args);
void AddCheckBagsFlags(CLI::App& app, CheckBagsArgs& args);
void AddStudyFlags(CLI::App& app, StudyArgs& args);
void AddStylizeFlags(CLI::App& app, StylizeArgs& args);
void AddTilesFlags(CLI::App& app, TilesArgs& args);
void AddExtractFlags(CLI::App& app, ExtractArgs& args);
void AddDistillStyleFlags(CLI::App& app, DistillStyleArgs& args);
void AddTrainStyleFlags(CLI::App& app, TrainStyleArgs& args);
void AddStyleBankFlags(CLI::App& app, StyleBankArgs& args);
void AddImportAdainFlags(CLI::App& app, ImportAdainArgs& args);
void AddImportHistAugFlags(CLI::App& app, ImportHistAugArgs& args);

}  // namespace slideaug
