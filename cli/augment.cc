#include <algorithm>
#include <array>
#include <future>
#include <iostream>
#include <ranges>

#include "absl/strings/str_join.h"
#include "cli/backend.h"
#include "cli/commands.h"
#include "cli/flag_applicability.h"
#include "cli/input_listing.h"
#include "cli/outputs.h"
#include "client/command_line/error_collector.h"
#include "client/command_line/progress_reporter.h"
#include "client/cpp/prefetcher.h"
#include "core/base/digest.h"
#include "core/base/spooled_writer.h"
#include "core/io/bags/bag_identity.h"
#include "core/io/bags/hdf5_template.h"
#include "proto/convert.h"

namespace slideaug {
namespace {

// Large enough for the client to split a block across all of its connections.
constexpr int64_t kRemoteBlockBytes = 8 << 20;
// An in-process server has one channel, and its copies of a block add to this process's memory.
constexpr int64_t kInProcessBlockBytes = 4 << 20;
constexpr int kPrefetchDepth = 2;

// Streams the bag through the server in blocks, so memory use is independent of the bag's size.
// Returns the augmented bag, whose features are in a temporary file next to the output.
absl::StatusOr<Bag> AugmentLocalBag(const Backend& backend, const FilePair& file,
                                    BagOptions options) {
  ABSL_ASSIGN_OR_RETURN(Bag bag, ReadBag(file.input_path));
  const StoredArray input = bag.features;
  const int64_t row_count = input.row_count();
  if (options.encoder.empty()) options.encoder = bag.encoder;
  if (options.randomness.key.empty()) {
    ABSL_ASSIGN_OR_RETURN(options.randomness.key, ComputeBagKey(bag));
  }

  const int64_t block_bytes = backend.server ? kInProcessBlockBytes : kRemoteBlockBytes;
  const int64_t max_block_row_count = 1 + block_bytes / (1 + input.row_bytes());
  // An empty bag is sent as one empty block, so that the server validates its width.
  const int64_t block_count =
      std::max<int64_t>(1, (row_count + max_block_row_count - 1) / max_block_row_count);
  // One buffer per prefetched block, and one for the block that is being written.
  std::array<std::string, kPrefetchDepth + 1> buffers;
  const auto augment_block = [&](int64_t block_index) -> absl::StatusOr<std::string_view> {
    // The blocks have equal sizes, so that the server never tests the distribution of a few rows.
    const int64_t first_row_index = row_count * block_index / block_count;
    const int64_t block_row_count = row_count * (block_index + 1) / block_count - first_row_index;
    std::string& buffer = buffers.at(block_index % buffers.size());
    buffer.resize(block_row_count * input.row_bytes());
    ABSL_RETURN_IF_ERROR(input.bytes.ReadInto(first_row_index * input.row_bytes(), buffer));
    const BagView block{input.dtype, block_row_count, input.width(), buffer.data(),
                        first_row_index};
    ABSL_RETURN_IF_ERROR(
        AnnotateStatus(file.input_path.string(),
                       backend.client.AugmentBag(block, buffer.data(), options).status()));
    return buffer;
  };
  Prefetcher<absl::StatusOr<std::string_view>> blocks(block_count, kPrefetchDepth, augment_block);
  SpooledWriter output(file.output_path);
  while (const auto block = blocks.Next()) {
    ABSL_RETURN_IF_ERROR(block->status());
    ABSL_RETURN_IF_ERROR(output.Append(**block));
  }
  bag.features.bytes = std::move(output).Finish();
  return bag;
}

absl::Status AugmentRemoteBag(const Client& client, const AugmentArgs& args,
                              const OutputWriter& writer, const std::string& settings_digest) {
  SpooledWriter output(args.output_path);
  const auto append_rows = [&](const v1::Accepted& /*accepted*/, std::string_view rows) {
    return output.Append(rows);
  };
  const ServerFile input{.path = args.input_path,
                         .sample = args.remote.sample_count,
                         .include_template = HasHdf5Extension(args.output_path)};
  ABSL_ASSIGN_OR_RETURN(const v1::Accepted accepted,
                        client.AugmentServerBag(input, args.options, append_rows));
  const v1::Contents& contents = accepted.contents();
  ABSL_ASSIGN_OR_RETURN(const DType dtype, FromProto(contents.element_type()));
  Bag bag{
      .features = {dtype, {contents.chosen_size(), contents.width()}, std::move(output).Finish()},
      .encoder = contents.encoder()};
  if (const auto& coords = contents.coords(); !coords.empty()) {
    bag.coords = {DType::kFloat64,
                  {coords.size() / 2, 2},
                  {reinterpret_cast<const char*>(coords.data()), coords.size() * sizeof(double)}};
  }
  const OutputOrigin origin{.command_digest = ComputeDigest(
                                settings_digest, contents.identity().empty()
                                                     ? GetInputName(args.input_path, args.remote)
                                                     : contents.identity())};
  ABSL_RETURN_IF_ERROR(writer.Write(args.output_path, origin, [&](const Path& path) {
    return contents.hdf5_template().empty()
               ? WriteBag(bag, path)
               : WriteBagFromTemplate(contents.hdf5_template(), bag.features, path);
  }));
  if (!contents.omitted_objects().empty()) {
    std::cerr << args.output_path.string() << ": omits "
              << absl::StrJoin(contents.omitted_objects(), ", ")
              << ", because --remote transfers neither links nor large datasets; augment a local "
                 "copy of the bag to keep them\n";
  } else if (contents.hdf5_template().empty() && input.include_template &&
             HasHdf5Extension(args.input_path)) {
    std::cerr << args.output_path.string()
              << ": has only features and coords; upgrade the server to keep the bag's dataset "
                 "names and attributes\n";
  }
  std::cout << "augmented " << bag.row_count() << " of " << contents.total() << " rows; "
            << FormatModelAndSeed(accepted) << '\n';
  if (args.remote.sample_count > 0)
    std::cout << "rows: " << absl::StrJoin(contents.chosen(), " ") << '\n';
  return absl::OkStatus();
}

// The input path of a remote bag is empty.
absl::StatusOr<std::vector<FilePair>> ListBagFiles(const AugmentArgs& args) {
  if (args.remote.enabled) return std::vector<FilePair>{{.output_path = args.output_path}};
  // CLAM trains from its copies, so the output needs them too.
  ABSL_ASSIGN_OR_RETURN(std::vector<Path> bag_paths,
                        ReportSkippedFiles(ListBags(args.input_path, ClamCopies::kListed)));
  return AssignOutputPaths(args.input_path, args.output_path, std::move(bag_paths), kBagExtensions);
}

std::string ComputeSettingsDigest(const AugmentArgs& args, const v1::ModelInfo& model) {
  const BagOptions& options = args.options;
  return ComputeDigest("augment", args.remote.sample_count, model.digest(),
                       options.strength.value_or(model.strength()), options.steps,
                       absl::StrJoin(ViewNames(options.views), " "), options.view_per_row,
                       ComputeRandomnessDigest(options.randomness));
}

}  // namespace

absl::Status RunAugmentCommand(AugmentArgs args) {
  ABSL_ASSIGN_OR_RETURN(args.options.views, FindViews(args.view_names));
  ABSL_ASSIGN_OR_RETURN(const std::vector<FilePair> files, ListBagFiles(args));
  ABSL_RETURN_IF_ERROR(ValidateBagExtension(files[0].output_path));
  if (files.size() > 1) {
    ABSL_RETURN_IF_ERROR(RejectKeyFlag(args.given_flags, files.size()));
  }
  if (args.backend.server_address.empty() && args.backend.model.empty())
    return MakeInvalidArgumentError("either --model FILE or --server ADDRESS is required");
  ABSL_ASSIGN_OR_RETURN(const OutputWriter writer,
                        LockOutputs(files, args.output_path, {.overwrite = args.overwrite}));
  ABSL_ASSIGN_OR_RETURN(const Backend backend, Backend::Create(args.backend));
  args.options.model = backend.model_name;

  // A call with an empty bag validates the options once, and obtains one seed for all files.
  ABSL_ASSIGN_OR_RETURN(const v1::Accepted accepted,
                        backend.client.AugmentBag({}, nullptr, args.options));
  const std::string settings_digest = ComputeSettingsDigest(args, accepted.model());
  const bool is_seed_generated = !args.options.randomness.seed;
  args.options.randomness.seed = accepted.seed();
  if (args.remote.enabled) return AugmentRemoteBag(backend.client, args, writer, settings_digest);
  const OutputOrigin combined_origin = CreateCombinedOrigin(settings_digest, files);
  ABSL_ASSIGN_OR_RETURN(const auto groups, GroupOutputs(writer, combined_origin, files));
  if (is_seed_generated) {  // A new seed cannot reproduce an existing file.
    ABSL_RETURN_IF_ERROR(
        writer.ValidateReplaceable(files[groups[0][0]].output_path, combined_origin));
  }

  int64_t augmented_bag_count = 0;
  int64_t augmented_row_count = 0;
  const auto augment_file = [&](const FilePair& file) -> absl::Status {
    auto pending_origin =
        std::async(std::launch::async, ComputeOutputOrigin, settings_digest, file.input_path);
    ABSL_ASSIGN_OR_RETURN(const Bag bag, AugmentLocalBag(backend, file, args.options));
    ABSL_ASSIGN_OR_RETURN(const OutputOrigin origin, pending_origin.get());
    ABSL_RETURN_IF_ERROR(writer.Write(file.output_path, origin,
                                      [&](const Path& path) { return WriteBag(bag, path); }));
    ++augmented_bag_count;
    augmented_row_count += bag.row_count();
    return absl::OkStatus();
  };
  ErrorCollector errors;
  ProgressReporter progress("bags", std::ssize(files));
  for (int64_t processed_count = 0; const int64_t file_index : groups | std::views::join) {
    const absl::Status status = augment_file(files[file_index]);
    errors.AddStatus(status);
    if (IsServerUnreachable(status) || absl::IsAlreadyExists(status)) break;
    progress.ReportProgress(++processed_count);
  }
  std::cout << "augmented " << augmented_bag_count << " of " << files.size() << " bags, "
            << augmented_row_count << " rows; " << FormatModelAndSeed(accepted) << '\n';
  return errors.GetCombinedStatus();
}

}  // namespace slideaug
