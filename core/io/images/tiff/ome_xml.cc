#include "core/io/images/tiff/ome_xml.h"

#include <algorithm>
#include <array>
#include <pugixml.hpp>

#include "absl/strings/match.h"

namespace slideaug {
namespace {

// Ignores namespace prefixes, which pugixml treats as part of a name.
std::vector<pugi::xml_node> ListChildren(pugi::xml_node parent, std::string_view local_name) {
  std::vector<pugi::xml_node> children;
  for (const pugi::xml_node child : parent.children()) {
    const std::string_view name = child.name();
    if (name.substr(name.find(':') + 1) == local_name) children.push_back(child);
  }
  return children;
}

pugi::xml_node FindChild(pugi::xml_node parent, std::string_view local_name) {
  const std::vector<pugi::xml_node> children = ListChildren(parent, local_name);
  return children.empty() ? pugi::xml_node() : children[0];
}

// Returns 0 if the size is missing or if its unit is not a length, such as "pixel".
double ParseMicrometres(pugi::xml_node pixels, const std::string& attribute_name) {
  // Writers use the micro sign, the Greek letter mu or "u", and either code point for angstroms.
  static constexpr auto kMicrometresPerUnit =
      std::to_array<std::pair<std::string_view, double>>({{"\u00B5m", 1},
                                                          {"\u03BCm", 1},
                                                          {"um", 1},
                                                          {"m", 1e6},
                                                          {"dm", 1e5},
                                                          {"cm", 1e4},
                                                          {"mm", 1e3},
                                                          {"nm", 1e-3},
                                                          {"pm", 1e-6},
                                                          {"\u00C5", 1e-4},
                                                          {"\u212B", 1e-4},
                                                          {"in", 25'400},
                                                          {"thou", 25.4}});
  const std::string_view unit = pixels.attribute(attribute_name + "Unit").as_string("um");
  const double size = pixels.attribute(attribute_name).as_double();
  for (const auto& [name, micrometres] : kMicrometresPerUnit) {
    if (name == unit && size > 0) return size * micrometres;
  }
  return 0;
}

// A display colour counts only for an anonymous channel, because fluorescence has them too.
std::optional<int> ParseRgbIndex(pugi::xml_node channel) {
  static constexpr std::array<std::string_view, 3> kNames = {"red", "green", "blue"};
  const std::string_view name = channel.attribute("Name").as_string();
  const bool is_anonymous = name.empty() && channel.attribute("Fluor").empty() &&
                            channel.attribute("EmissionWavelength").empty();
  const auto rgba = static_cast<uint32_t>(channel.attribute("Color").as_llong());
  for (int index = 0; index < 3; ++index) {
    if (absl::EqualsIgnoreCase(name, kNames[index]) ||
        absl::EqualsIgnoreCase(name, kNames[index].substr(0, 1)) ||
        (is_anonymous && rgba >> 8 == 0xFF0000U >> 8 * index))
      return index;
  }
  return std::nullopt;
}

// Returns the index, in the image's DimensionOrder, of the plane at the given coordinates.
double ComputePlaneIndex(pugi::xml_node pixels, int channel_count, double channel_index,
                         double z_index, double time_index) {
  double plane_index = 0;
  double stride = 1;
  for (const char axis : std::string_view(pixels.attribute("DimensionOrder").as_string("XYCZT"))) {
    if (axis == 'X' || axis == 'Y') continue;
    plane_index += stride * (axis == 'C' ? channel_index : axis == 'Z' ? z_index : time_index);
    stride *= axis == 'C' ? channel_count : pixels.attribute(std::string("Size") + axis).as_int(1);
  }
  return plane_index;
}

// Each TiffData element maps a run of planes to consecutive directories of one file.
std::optional<int64_t> FindDirectoryIndex(pugi::xml_node pixels, int channel_count,
                                          int channel_index, std::string_view file_uuid) {
  const double plane_index = ComputePlaneIndex(pixels, channel_count, channel_index, 0, 0);
  std::vector<pugi::xml_node> runs = ListChildren(pixels, "TiffData");
  if (runs.empty()) runs.emplace_back();  // A null node has the default of every attribute.
  for (const pugi::xml_node run : runs) {
    const auto get_attribute = [&](const char* name) { return run.attribute(name).as_int(); };
    const double index_in_run =
        plane_index - ComputePlaneIndex(pixels, channel_count, get_attribute("FirstC"),
                                        get_attribute("FirstZ"), get_attribute("FirstT"));
    const int plane_count =
        run.attribute("PlaneCount").as_int(run.attribute("IFD").empty() ? INT32_MAX : 1);
    const std::string_view uuid = FindChild(run, "UUID").child_value();
    if (index_in_run >= 0 && index_in_run < plane_count &&
        (uuid.empty() || file_uuid.empty() || uuid == file_uuid))
      return get_attribute("IFD") + static_cast<int64_t>(index_in_run);
  }
  return std::nullopt;
}

OmeImage ParseImage(pugi::xml_node element, std::string_view file_uuid) {
  const pugi::xml_node pixels = FindChild(element, "Pixels");
  OmeImage image{.name = element.attribute("Name").as_string(),
                 .size = {pixels.attribute("SizeX").as_int(), pixels.attribute("SizeY").as_int()},
                 .sample_count = pixels.attribute("SizeC").as_int(1),
                 .significant_bits = pixels.attribute("SignificantBits").as_int()};
  if (const double x_mpp = ParseMicrometres(pixels, "PhysicalSizeX"); x_mpp > 0) {
    const double y_mpp = ParseMicrometres(pixels, "PhysicalSizeY");
    image.resolution = Resolution{x_mpp, y_mpp > 0 ? y_mpp : x_mpp};
  }
  std::vector<pugi::xml_node> channels = ListChildren(pixels, "Channel");
  if (channels.empty()) channels.emplace_back();
  const auto channel_count = static_cast<int>(channels.size());
  for (int channel_index = 0; channel_index < channel_count; ++channel_index) {
    // The channels after the third are never read, and each search is linear in the plane count.
    image.channels.push_back(
        {.name = channels[channel_index].attribute("Name").as_string(),
         .rgb_index = ParseRgbIndex(channels[channel_index]),
         .directory_index =
             channel_index < 3 ? FindDirectoryIndex(pixels, channel_count, channel_index, file_uuid)
                               : std::nullopt});
  }
  return image;
}

}  // namespace

std::vector<OmeImage> ParseOmeXml(std::string_view description) {
  pugi::xml_document document;
  if (!document.load_buffer(description.data(), description.size())) return {};
  const pugi::xml_node root = FindChild(document, "OME");
  std::vector<OmeImage> images;
  for (const pugi::xml_node element : ListChildren(root, "Image")) {
    OmeImage image = ParseImage(element, root.attribute("UUID").as_string());
    if (std::ranges::any_of(image.channels, [](const OmeChannel& channel) {
          return channel.directory_index.has_value();
        }))
      images.push_back(std::move(image));
  }
  return images;
}

}  // namespace slideaug
