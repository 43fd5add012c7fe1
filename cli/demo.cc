#include <iostream>
#include <map>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "cli/bundled_files.h"
#include "cli/commands.h"
#include "cli/trainer_process.h"
#include "client/cpp/prefetcher.h"
#include "core/base/digest.h"
#include "core/base/output_writer.h"
#include "core/base/random.h"
#include "core/io/bags/synthetic.h"
#include "core/io/images/codec.h"
#include "core/io/images/synthetic.h"
#include "core/io/images/transforms.h"
#include "core/io/slides/tiff.h"
#include "core/io/slides/tiling.h"
#include "core/runtime/aten.h"
#include "core/runtime/tensors.h"
#include "server/server.h"

namespace slideaug {
namespace {

constexpr int kTrainingBagCount = 20;
constexpr int kTestBagCount = 8;
constexpr int64_t kRowsPerBag = 1000;
constexpr int64_t kFeatureWidth = 384;
constexpr int kTileCount = 3;
constexpr int kEpochCount = 5;
constexpr int kTileSize = 256;
constexpr double kTileMpp = 0.5;

// Any run of the demo may replace the files of an earlier one.
absl::Status WriteDemoFile(const OutputWriter& writer, const Path& path,
                           absl::FunctionRef<absl::Status(const Path&)> write_file) {
  return writer.Write(path, {.command_digest = ComputeDigest("demo")}, write_file);
}

absl::Status WriteDemoBag(const OutputWriter& writer, const Path& bag_path, const Bag& bag) {
  return WriteDemoFile(writer, bag_path, [&](const Path& path) { return WriteBag(bag, path); });
}

// Returns the paths of the models that it wrote.
absl::StatusOr<std::vector<Path>> CreateModels(const DemoArgs& args, const OutputWriter& writer) {
  std::cout << absl::StrFormat(
      "1. Generating a synthetic cohort, with no patient data: %d bags of %d tiles x %d "
      "features.\n",
      kTrainingBagCount, kRowsPerBag, kFeatureWidth);
  const Path bags_directory = args.output_directory / "bags";
  for (int slide_index = 0; slide_index < kTrainingBagCount; ++slide_index) {
    ABSL_RETURN_IF_ERROR(
        WriteDemoBag(writer, bags_directory / absl::StrFormat("synthetic-%02d.h5", slide_index),
                     GenerateSyntheticBag(kRowsPerBag, kFeatureWidth, slide_index)));
  }
  std::cout << "\n2. Training a denoiser on these bags.\n" << std::flush;
  const Path denoiser_path = args.output_directory / "models/synthetic.safetensors";
  ABSL_RETURN_IF_ERROR(RunTrainDenoiserCommand(
      {.input_path = bags_directory, .model_path = denoiser_path, .overwrite = args.overwrite}));
  if (args.encoder_path.empty()) return std::vector{denoiser_path};
  const Path style_model_path = args.output_directory / "models/adain.safetensors";
  ABSL_RETURN_IF_ERROR(RunImportAdainCommand(
      {args.encoder_path, args.decoder_path, style_model_path, args.overwrite}));
  return std::vector{denoiser_path, style_model_path};
}

std::string FormatSimilarity(const at::Tensor& input_rows, const at::Tensor& output_rows) {
  const at::Tensor centred_input = input_rows - input_rows.mean(0);
  const at::Tensor centred_output = output_rows - input_rows.mean(0);
  const at::Tensor cosines = (centred_input * centred_output).sum(1) /
                             (centred_input.norm(2, 1) * centred_output.norm(2, 1));
  const at::Tensor variance_ratio =
      output_rows.var(0, /*unbiased=*/true).sum() / input_rows.var(0, /*unbiased=*/true).sum();
  return absl::StrFormat("centred cosine similarity to the input %.2f, relative variance %.0f%%",
                         cosines.mean().item<double>(), 100 * variance_ratio.item<double>());
}

absl::Status AugmentTestBags(const Client& client) {
  std::vector<Array> bags(kTestBagCount);
  for (int i = 0; i < kTestBagCount; ++i)
    bags[i] = GenerateSyntheticFeatures(kRowsPerBag, kFeatureWidth, kTrainingBagCount + i);
  for (const double strength : {0.25, 0.5, 1.0}) {
    const auto augment_bag = [&](int64_t bag_index) -> absl::StatusOr<Array> {
      Array bag = bags[bag_index];
      const BagView view{bag.dtype, kRowsPerBag, kFeatureWidth, bag.bytes.data()};
      ABSL_RETURN_IF_ERROR(
          client.AugmentBag(view, bag.bytes.data(), {.strength = strength}).status());
      return bag;
    };
    const absl::Time start_time = absl::Now();
    Prefetcher<absl::StatusOr<Array>> augmented_bags(kTestBagCount, /*depth=*/2, augment_bag);
    std::vector<at::Tensor> inputs;
    std::vector<at::Tensor> outputs;
    while (const std::optional<absl::StatusOr<Array>> bag = augmented_bags.Next()) {
      ABSL_RETURN_IF_ERROR(bag->status());
      inputs.push_back(ToTensor(bags[outputs.size()]));
      outputs.push_back(ToTensor(**bag));
    }
    const double rows_per_second =
        kTestBagCount * kRowsPerBag / absl::ToDoubleSeconds(absl::Now() - start_time);
    std::cout << absl::StrFormat("strength %.2f: %.0f rows/s, %s\n", strength, rows_per_second,
                                 FormatSimilarity(at::cat(inputs), at::cat(outputs)));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<RgbImage>> SampleSlideTiles(const DemoArgs& args,
                                                       const OutputWriter& writer) {
  Path slide_path = args.slide_path;
  if (slide_path.empty()) {
    slide_path = args.output_directory / "synthetic.tiff";
    ABSL_RETURN_IF_ERROR(WriteDemoFile(writer, slide_path, [](const Path& path) {
      return WriteTiledTiff(GenerateSyntheticTissue({2048, 1536}, 0), kTileMpp, path);
    }));
  }
  ABSL_ASSIGN_OR_RETURN(const Slide slide, Slide::Open(slide_path));
  // A slide whose resolution is unknown or coarser than kTileMpp is tiled without resampling.
  const double slide_mpp = slide.mpp().value_or(kTileMpp);
  const Tiling tiling{.mpp = std::max(kTileMpp, slide_mpp),
                      .size = kTileSize,
                      .min_tissue = 0.75,
                      .slide_mpp = slide_mpp};
  ABSL_ASSIGN_OR_RETURN(const TileGrid grid, SelectTiles(slide, tiling));
  std::vector<RgbImage> tiles;
  for (const int64_t tile_index : SampleRandomIndices(0, kTileCount, std::ssize(grid.corners))) {
    ABSL_ASSIGN_OR_RETURN(tiles.emplace_back(),
                          slide.ReadRegion(grid.corners[tile_index], grid.span, grid.side));
  }
  if (tiles.empty())
    return absl::NotFoundError(slide_path.string() + ": no stained tissue was found");
  return tiles;
}

// Each row of the contact sheet shows one tile, followed by its stylised version in each epoch.
absl::Status WriteStylizedContactSheet(const Client& client, const std::vector<RgbImage>& tiles,
                                       TileOptions options, const OutputWriter& writer,
                                       const Path& sheet_path) {
  constexpr int kColumnCount = 1 + kEpochCount;
  std::vector<RgbImage> cells(tiles.size() * kColumnCount);
  const absl::Time start_time = absl::Now();
  for (int epoch = 1; epoch <= kEpochCount; ++epoch) {
    std::vector<Tile> batch(tiles.size());
    std::ranges::transform(tiles, batch.begin(), Tile::Raw);
    options.randomness.epoch = epoch;
    ABSL_RETURN_IF_ERROR(client.StylizeTiles(batch, options).status());
    for (size_t row_index = 0; row_index < tiles.size(); ++row_index) {
      cells[row_index * kColumnCount] = tiles[row_index];
      cells[row_index * kColumnCount + epoch] = {batch[row_index].size, batch[row_index].bytes};
    }
  }
  const double tiles_per_second = static_cast<double>(tiles.size() * kEpochCount) /
                                  absl::ToDoubleSeconds(absl::Now() - start_time);
  ABSL_RETURN_IF_ERROR(WriteDemoFile(writer, sheet_path, [&](const Path& path) {
    return WriteImage(CreateImageGrid(cells, kColumnCount, /*gap_pixels=*/4), path);
  }));
  std::cout << absl::StrFormat("%.1f tiles/s; the contact sheet is %s\n", tiles_per_second,
                               sheet_path.string());
  return absl::OkStatus();
}

// A slide is labelled positive if the mean of its first feature exceeds the cohort's median.
absl::Status WriteLabelledCohort(const OutputWriter& writer, const Path& directory) {
  constexpr int kSlideCount = 90;
  constexpr int64_t kRowsPerSlide = 100;
  std::multimap<float, std::string> slide_ids_by_mean;
  for (int slide_index = 0; slide_index < kSlideCount; ++slide_index) {
    const std::string slide_id = absl::StrFormat("patient-%02d", slide_index);
    const Bag bag = GenerateSyntheticBag(kRowsPerSlide, kFeatureWidth,
                                         kTrainingBagCount + kTestBagCount + slide_index);
    ABSL_RETURN_IF_ERROR(WriteDemoBag(writer, directory / (slide_id + ".h5"), bag));
    ABSL_ASSIGN_OR_RETURN(const Array features, bag.features.Load());
    slide_ids_by_mean.emplace(ToTensor(features).select(1, 0).mean().item<float>(), slide_id);
  }
  std::string label_table = "slide_id,label\n";
  for (int rank = 0; const auto& [mean, slide_id] : slide_ids_by_mean) {
    absl::StrAppend(&label_table, slide_id,
                    rank++ < kSlideCount / 2 ? ",negative\n" : ",positive\n");
  }
  return WriteDemoFile(writer, directory / "labels.csv",
                       [&](const Path& path) { return WriteFile(path, {label_table}); });
}

// The trainer runs as a separate process, as it would on another machine.
absl::Status TrainClassifier(const DemoArgs& args, const OutputWriter& writer,
                             const std::string& server_address) {
  const Path& output_directory = args.output_directory;
  const Path cohort_directory = output_directory / "cohort";
  ABSL_RETURN_IF_ERROR(WriteLabelledCohort(writer, cohort_directory));
  std::vector<std::string> arguments = {"mil",      cohort_directory,
                                        "--labels", cohort_directory / "labels.csv",
                                        "--server", server_address,
                                        "--folds",  "3",
                                        "--epochs", "10",
                                        "--out",    output_directory / "mil"};
  if (args.overwrite) arguments.emplace_back("--overwrite");
  std::cout << "slideaug-trainer " << absl::StrJoin(arguments, " ") << '\n';
  return RunTrainerProcess(arguments);
}

}  // namespace

absl::Status RunDemoCommand(const DemoArgs& args) {
  ABSL_ASSIGN_OR_RETURN(
      const OutputWriter writer,
      OutputWriter::LockDirectory(args.output_directory,
                                  {.overwrite = args.overwrite, .input_paths = {args.slide_path}}));
  // Runs first, so that an invalid --slide fails before training starts.
  ABSL_ASSIGN_OR_RETURN(const std::vector<RgbImage> tiles, SampleSlideTiles(args, writer));
  ServerOptions server_options{.listen_address = "127.0.0.1:0"};
  ABSL_ASSIGN_OR_RETURN(server_options.engine.model_paths, CreateModels(args, writer));
  server_options.engine.default_style_model_path = GetBundledStyleModelPath();
  server_options.engine.default_styles_path = GetBundledStyleBankPath();
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Server> server, Server::Start(server_options));
  const Client client(server->address());
  std::cout << "\n3. Serving on " << server->address() << ", and augmenting " << kTestBagCount
            << " bags that were not used in training.\n";
  ABSL_RETURN_IF_ERROR(AugmentTestBags(client));

  std::cout << "\n4. Stylising tiles of "
            << (args.slide_path.empty() ? "a synthetic slide" : args.slide_path.string()) << " for "
            << kEpochCount << " epochs.\n"
            << std::flush;
  TileOptions tile_options{.randomness = {.seed = 0}};
  if (!args.encoder_path.empty()) {
    // The bundled style bank may be incompatible with the imported encoder.
    for (int seed = 0; seed < kEpochCount; ++seed)
      tile_options.styles.push_back(Tile::Raw(GenerateSyntheticPainting({256, 256}, seed)));
  }
  ABSL_RETURN_IF_ERROR(WriteStylizedContactSheet(client, tiles, tile_options, writer,
                                                 args.output_directory / "sheet.png"));

  std::cout << "\n5. Training a MIL classifier on other synthetic slides, with augmentation from "
               "the server.\n";
  return TrainClassifier(args, writer, server->address());
}

}  // namespace slideaug
