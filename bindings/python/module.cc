// The extension behind slideaug.Engine. Only client/python/slideaug calls it. Options
// arrive as the protocol's headers, so that they are validated as on a server.

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <deque>

#include "bindings/python/call_scope.h"
#include "bindings/python/python_buffer.h"
#include "core/api/model_files.h"
#include "core/base/random.h"
#include "core/engine/inline_engine.h"
#include "core/transforms/views/masks.h"
#include "proto/convert.h"

namespace slideaug {
namespace {

namespace nb = nanobind;
using enum PythonBuffer::Access;

std::string_view ToStringView(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

template <typename Range>
nb::bytearray ToByteArray(const Range& values) {
  return nb::bytearray(values.data(), values.size() * sizeof(values[0]));
}

nb::bytes Serialize(const google::protobuf::MessageLite& message) {
  const std::string bytes = message.SerializeAsString();
  return nb::bytes(bytes.data(), bytes.size());
}

template <typename Message>
Message ParseMessage(const nb::bytes& bytes) {
  Message message;
  if (!message.ParseFromString(ToStringView(bytes))) throw nb::value_error("malformed header");
  return message;
}

template <typename Header>
auto ParseHeader(const nb::bytes& bytes) {
  return GetValueOrRaise(FromProto(ParseMessage<Header>(bytes)));
}

// `randomness` is (seed, key, epoch).
Randomness ToRandomness(nb::handle randomness) {
  return {nb::cast<uint64_t>(randomness[0]),
          std::string(ToStringView(nb::cast<nb::bytes>(randomness[1]))),
          nb::cast<uint64_t>(randomness[2])};
}

// The images of a call. A tile is copied only when its turn comes.
class ImageList {
 public:
  // Each element of `images` is (serialized Image without data, data).
  explicit ImageList(const nb::list& images) {
    for (const nb::handle image : images) {
      tiles_.push_back(ParseHeader<v1::Image>(nb::cast<nb::bytes>(image[0])));
      payloads_.emplace_back(image[1], kRead);
    }
  }

  int64_t size() const { return std::ssize(tiles_); }

  Tile operator()(int64_t index) const {
    Tile tile = tiles_[index];
    tile.bytes = payloads_[index].buffer().ToStringView();
    return tile;
  }

 private:
  std::vector<Tile> tiles_;
  std::deque<PythonBuffer> payloads_;
};

// What a call resolved. It becomes a message only if the caller asks for one.
struct CallInfo {
  SessionInfo info;
  std::shared_ptr<const InlineEngine> engine;  // Owns the models that `info` points to.
};

class PythonEngine {
 public:
  PythonEngine(const std::optional<Path>& models_directory,
               const std::vector<std::string>& encoder_names,
               const std::optional<Path>& styles_path, const std::optional<Path>& data_root,
               const std::string& device, const std::string& precision, int thread_count,
               const Path& bundled_directory)
      : thread_count_(thread_count) {
    EngineOptions options{.data_root = data_root.value_or(""),
                          .styles_path = styles_path.value_or(""),
                          .default_style_model_path = bundled_directory / kBundledStyleModelName,
                          .default_styles_path = bundled_directory / kBundledStyleBankName,
                          .device = device,
                          .precision = precision};
    for (const std::string& name : encoder_names) options.encoders.push_back({.name = name});
    if (models_directory)
      options.model_paths = GetValueOrRaise(ListFiles(*models_directory, kModelExtensions));
    std::unique_ptr<InlineEngine> engine =
        CallEngine(thread_count, [&](const InlineCallOptions& call) {
          return InlineEngine::Create(std::move(options), call.thread_count);
        });
    engine_.reset(engine.release(), [process_id = process_id_](const InlineEngine* unused_engine) {
      // Freeing GPU memory in a forked child would abort it.
      if (!unused_engine->GetGpuIndex() || getpid() == process_id) delete unused_engine;
    });
  }

  std::vector<std::string> ListSkippedStyles() const {
    std::vector<std::string> messages;
    for (const absl::Status& error : engine_->registry().skipped_style_errors())
      messages.emplace_back(error.message());
    return messages;
  }

  nb::list ListModels() const {
    nb::list messages;
    for (const Model* model : Call([&](const InlineCallOptions& call) {
           return engine_->ListModels(call.thread_count);
         })) {
      const ModelInfo& info = model->GetInfo();
      v1::ModelInfo message = ToProto(info);
      message.mutable_training_bags()->Add(info.training_bags.begin(), info.training_bags.end());
      messages.append(Serialize(message));
    }
    return messages;
  }

  // Returns the serialized ModelInfo, mean, scale, axes and gains.
  nb::tuple GetWhitening(const std::string& name) const {
    const Model* model = GetValueOrRaise(engine_->registry().FindWhiteningModel(name));
    const auto& [mean, scale, axes, gains] = *model->GetWhitening();
    return nb::make_tuple(Serialize(ToProto(model->GetInfo())), ToByteArray(mean),
                          ToByteArray(scale), ToByteArray(axes), ToByteArray(gains));
  }

  CallInfo AugmentRows(const BagRequest& cached_request, nb::handle randomness, int64_t row_count,
                       nb::handle input, nb::handle output) const {
    BagRequest request = cached_request;
    request.options.randomness = ToRandomness(randomness);
    request.rows = row_count;
    const PythonBuffer input_buffer(input, kRead), output_buffer(output, kWrite);
    const auto run = [&](const InlineCallOptions& call) {
      return engine_->AugmentRows(std::move(request),
                                  {input_buffer.buffer(), output_buffer.buffer()}, call);
    };
    return {Call(run), engine_};
  }

  CallInfo StylizePixels(const TileOptions& cached_request, nb::handle randomness,
                         const std::array<int, 4>& shape, std::string_view dtype_name,
                         bool is_channels_first, nb::handle input, nb::handle output) const {
    TileOptions request = cached_request;
    request.randomness = ToRandomness(randomness);
    const PythonBuffer input_buffer(input, kRead), output_buffer(output, kWrite);
    const PixelChunk batch{
        .tile_count = shape[0],
        .size = is_channels_first ? ImageSize{shape[3], shape[2]} : ImageSize{shape[2], shape[1]},
        .format = {GetValueOrRaise(FindDType(&DTypeInfo::name, dtype_name)), is_channels_first},
        .input = input_buffer.buffer(),
        .output = output_buffer.buffer()};
    const auto run = [&](const InlineCallOptions& call) {
      return engine_->StylizePixels(std::move(request), batch, call);
    };
    return {Call(run), engine_};
  }

  // Returns the CallInfo, and (height, width, RGB pixels) for each image.
  nb::tuple StylizeImages(const TileOptions& cached_request, nb::handle randomness,
                          const nb::list& images) const {
    TileOptions request = cached_request;
    request.randomness = ToRandomness(randomness);
    const ImageList image_list(images);
    std::deque<Tile> tiles;
    const auto store_tile = [&](ChunkResult& result) { tiles.push_back(std::move(result.tile)); };
    SessionInfo info = Call([&](const InlineCallOptions& call) {
      return engine_->ProcessTiles(std::move(request), image_list.size(), image_list, store_tile,
                                   call);
    });
    nb::list results;
    for (; !tiles.empty(); tiles.pop_front()) {
      const Tile& tile = tiles.front();
      results.append(nb::make_tuple(tile.size.height, tile.size.width, ToByteArray(tile.bytes)));
    }
    return nb::make_tuple(CallInfo{std::move(info), engine_}, results);
  }

  // Returns the serialized Accepted, the tile count, and all features and parameters as float32.
  nb::tuple EmbedImages(const nb::bytes& header_bytes, const nb::list& images) const {
    const auto header = ParseMessage<v1::EmbedHeader>(header_bytes);
    const EmbedOptions request = GetValueOrRaise(FromProto(header));
    const ImageList image_list(images);
    int64_t tile_count = 0;
    std::string features;
    std::vector<float> parameters;
    const auto store_features = [&](ChunkResult& result) {
      ++tile_count;
      features.append(result.rows.ToStringView());
      parameters.append_range(result.parameters);
    };
    FileContents contents;
    const SessionInfo info = Call([&](const InlineCallOptions& call) {
      if (!header.has_file())
        return engine_->ProcessTiles(request, image_list.size(), image_list, store_features, call);
      return engine_->ProcessSlide(request, FromProto(header.file()), contents, store_features,
                                   call);
    });
    return nb::make_tuple(Serialize(ToProto(info)), tile_count, ToByteArray(features),
                          ToByteArray(parameters));
  }

  void Synchronize() const {
    if (IsGpuInherited()) return;  // The parent reports the errors of its calls.
    Call([&](const InlineCallOptions& /*call*/) { return engine_->Synchronize(); });
  }

 private:
  bool IsGpuInherited() const { return engine_->GetGpuIndex() && getpid() != process_id_; }

  template <typename Body>
  auto Call(const Body& body) const -> decltype(CallEngine(0, body)) {
    if (IsGpuInherited()) {
      RaiseError(absl::FailedPreconditionError(
          "an Engine cannot use a GPU in a forked process, such as a DataLoader worker; call it in "
          "the training process (for bags, wrap the loader in Prefetcher), pass "
          "multiprocessing_context=\"spawn\" to the DataLoader, or create the Engine with "
          "device=\"cpu\""));
    }
    return CallEngine(thread_count_, body);
  }

  const int thread_count_;
  const pid_t process_id_ = getpid();
  std::shared_ptr<InlineEngine> engine_;
};

// Applies the geometry that tiles get from `request` and `randomness`, whose key is not empty.
// `shape` is (tile count, plane count, height, width, bytes per element).
void TransformPythonMasks(const TileOptions& request, nb::handle randomness,
                          const std::array<int, 5>& shape, nb::handle input, nb::handle output) {
  const auto [seed, key, epoch] = ToRandomness(randomness);
  const MaskLayout layout{shape[0], shape[1], {shape[3], shape[2]}, static_cast<size_t>(shape[4])};
  const PythonBuffer input_buffer(input, kRead), output_buffer(output, kWrite);
  CallEngine(1, [&](const InlineCallOptions& /*call*/) {
    return TransformMasks(request.view, DeriveRandomKey(seed.value_or(0), key, epoch), layout,
                          input_buffer.buffer().GetBytes(), output_buffer.buffer().GetBytes());
  });
}

void DefineModule(nb::module_& module) {
  nb::set_leak_warnings(false);  // A daemon thread may hold an engine at exit.
  InstallForkHandlers();

  module.def("resolve_gpu_index", [](const std::string& device_name) {
    return GetValueOrRaise(BorrowedDevice::Create(device_name))->GetGpuIndex();
  });

  const nb::class_<BagRequest> bag_request_class(module, "BagRequest");
  module.def("parse_bag_header", ParseHeader<v1::BagHeader>);
  nb::class_<TileOptions>(module, "TileRequest")
      .def_prop_ro("needs_model", [](const TileOptions& tiles) { return tiles.view.HasStyle(); });
  module.def("parse_tile_header", ParseHeader<v1::TileHeader>);
  module.def("transform_masks", TransformPythonMasks);

  nb::class_<CallInfo>(module, "CallInfo")
      .def("serialize", [](const CallInfo& call) { return Serialize(ToProto(call.info)); })
      .def_prop_ro("model_id", [](const CallInfo& call) {
        return reinterpret_cast<uintptr_t>(call.info.model);
      });

  using OptionalPath = const std::optional<Path>&;
  nb::class_<PythonEngine>(module, "Engine")
      .def(nb::init<OptionalPath, const std::vector<std::string>&, OptionalPath, OptionalPath,
                    const std::string&, const std::string&, int, const Path&>(),
           nb::arg("models_directory").none(), nb::arg("encoders"), nb::arg("styles").none(),
           nb::arg("data_root").none(), nb::arg("device"), nb::arg("precision"), nb::arg("threads"),
           nb::arg("bundled_directory"))
      .def("list_skipped_styles", &PythonEngine::ListSkippedStyles)
      .def("list_models", &PythonEngine::ListModels)
      .def("get_whitening", &PythonEngine::GetWhitening)
      .def("augment_rows", &PythonEngine::AugmentRows)
      .def("stylize_pixels", &PythonEngine::StylizePixels)
      .def("stylize_images", &PythonEngine::StylizeImages)
      .def("embed_images", &PythonEngine::EmbedImages)
      .def("synchronize", &PythonEngine::Synchronize);
}

}  // namespace
}  // namespace slideaug

NB_MODULE(slideaug_native, module) { slideaug::DefineModule(module); }
