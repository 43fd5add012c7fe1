#include "core/io/weights/zip.h"

#include <zip.h>

#include <list>
#include <mutex>

namespace slideaug {
namespace {

constexpr uint64_t kMaxDecompressedBytes = 64 << 20;
constexpr int64_t kBlockBytes = 1 << 20;

// The state of a zip_source_function callback. Buffers `bytes`, because libzip reads only a few
// kilobytes per call.
struct ZipSource {
  static zip_int64_t HandleCommand(void* state, void* data, zip_uint64_t length,
                                   zip_source_cmd_t command) {
    auto& source = *static_cast<ZipSource*>(state);
    switch (command) {
      case ZIP_SOURCE_READ: return source.ReadNextBytes(static_cast<char*>(data), length);
      case ZIP_SOURCE_STAT: {
        auto* entry = static_cast<zip_stat_t*>(data);
        zip_stat_init(entry);
        entry->size = source.bytes.size();
        entry->valid = ZIP_STAT_SIZE;
        return sizeof(*entry);
      }
      case ZIP_SOURCE_ERROR:
        *static_cast<std::array<int, 2>*>(data) = {ZIP_ER_READ, 0};
        return 2 * sizeof(int);
      case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_READABLE;
      default: return 0;
    }
  }

  zip_int64_t ReadNextBytes(char* output, size_t length) {
    if (consumed_bytes == block.size()) {
      offset += std::ssize(block);
      consumed_bytes = 0;
      block = std::string(std::min(kBlockBytes, bytes.size() - offset), '\0');
      status = bytes.ReadInto(offset, block);
      if (!status.ok()) return -1;
    }
    const size_t copied_bytes = block.copy(output, length, consumed_bytes);
    consumed_bytes += copied_bytes;
    return static_cast<zip_int64_t>(copied_bytes);
  }

  RandomAccessReader bytes;
  int64_t offset = 0;
  std::string block;
  size_t consumed_bytes = 0;
  absl::Status status;
};

}  // namespace

struct ZipReader::Archive {
  std::unique_ptr<zip_t, decltype(&zip_discard)> handle;
  Path path;
  FileVersion version;
  std::recursive_mutex mutex;  // An archive's entries share one file position.
};

absl::StatusOr<ZipReader> ZipReader::Open(const Path& path, ZipRoot root) {
  ABSL_ASSIGN_OR_RETURN(const FileVersion version, FileVersion::FromPath(path));
  zip_t* handle = zip_open(path.c_str(), ZIP_RDONLY, nullptr);
  if (handle == nullptr)
    return MakeInvalidArgumentError(
        "the file is truncated or corrupt: its zip index is unreadable");
  ZipReader reader;
  reader.archive_.reset(new Archive{{handle, zip_discard}, path, version});
  if (root == ZipRoot::kArchive) return reader;
  const char* first_entry_name = zip_get_name(handle, 0, ZIP_FL_ENC_RAW);
  const std::string name = first_entry_name == nullptr ? "" : first_entry_name;
  reader.directory_prefix_ = name.substr(0, name.find('/') + 1);
  return reader;
}

bool ZipReader::HasEntry(const std::string& name) const {
  const std::scoped_lock lock(archive_->mutex);
  return zip_name_locate(archive_->handle.get(), (directory_prefix_ + name).c_str(),
                         ZIP_FL_ENC_RAW) >= 0;
}

absl::StatusOr<RandomAccessReader> ZipReader::OpenEntry(const std::string& name) const {
  const std::scoped_lock lock(archive_->mutex);
  zip_stat_t entry;
  if (zip_stat(archive_->handle.get(), (directory_prefix_ + name).c_str(), ZIP_FL_ENC_RAW,
               &entry) != 0)
    return MakeInvalidArgumentError(
        "not a PyTorch or NumPy file, or the file is corrupt: missing zip entry '", name, "'");
  const bool is_compressed = entry.comp_method != ZIP_CM_STORE;
  if (const uint64_t max_bytes = std::max<uint64_t>(archive_->version.size_bytes,
                                                    is_compressed ? kMaxDecompressedBytes : 0);
      entry.size > max_bytes) {
    return MakeInvalidArgumentError("zip entry '", name, "' must be at most ", max_bytes,
                                    " bytes in a file of this size; got ", entry.size);
  }

  const std::shared_ptr<zip_file_t> file(zip_fopen_index(archive_->handle.get(), entry.index, 0),
                                         [archive = archive_](zip_file_t* open_file) {
                                           const std::scoped_lock close_lock(archive->mutex);
                                           if (open_file != nullptr) zip_fclose(open_file);
                                         });
  const auto size = static_cast<int64_t>(entry.size);
  std::string block(is_compressed ? size + 1 : std::min(size + 1, kBlockBytes), '\0');
  // libzip verifies the checksum when a read reaches the end of the entry.
  int64_t total_bytes_read = 0;
  int64_t bytes_read = file ? 1 : -1;
  while (bytes_read > 0 && total_bytes_read <= size &&
         (bytes_read = zip_fread(file.get(), block.data(), block.size())) > 0)
    total_bytes_read += bytes_read;
  ABSL_RETURN_IF_ERROR(archive_->version.ValidateUnchanged(archive_->path));
  if (bytes_read != 0 || total_bytes_read != size) {
    return absl::DataLossError(
        absl::StrCat("the file is corrupt: '", name, "' fails its checksum"));
  }
  if (size < std::ssize(block)) return RandomAccessReader(std::move(block.erase(size)));
  const RandomAccessReader reader(size, [archive = archive_, file](int64_t offset,
                                                                   std::span<char> output) {
    const std::scoped_lock read_lock(archive->mutex);
    return zip_fseek(file.get(), offset, SEEK_SET) == 0 &&
                   zip_fread(file.get(), output.data(), output.size()) == std::ssize(output)
               ? absl::OkStatus()
               : absl::DataLossError(absl::StrCat("failed to read ", output.size(),
                                                  " bytes at offset ", offset, " of a zip entry"));
  });
  return reader.WithVersionCheck(archive_->path, archive_->version);
}

absl::Status WriteZip(const Path& path, const std::map<std::string, RandomAccessReader>& entries) {
  std::list<ZipSource> sources;
  std::unique_ptr<zip_t, decltype(&zip_discard)> archive(
      zip_open(path.c_str(), ZIP_CREATE | ZIP_TRUNCATE, nullptr), zip_discard);
  if (archive == nullptr) return absl::FailedPreconditionError("cannot be written");
  const auto get_error = [&]() -> absl::Status {
    for (const ZipSource& source : sources) ABSL_RETURN_IF_ERROR(source.status);
    return absl::FailedPreconditionError(zip_strerror(archive.get()));
  };
  for (const auto& [name, bytes] : entries) {
    zip_source_t* source =
        zip_source_function(archive.get(), ZipSource::HandleCommand, &sources.emplace_back(bytes));
    const zip_int64_t index = zip_file_add(archive.get(), ("archive/" + name).c_str(), source, 0);
    if (index < 0) {
      zip_source_free(source);
      return get_error();
    }
    zip_set_file_compression(archive.get(), index, ZIP_CM_STORE, 0);
    // A fixed timestamp (1980-01-01) makes the output reproducible.
    zip_file_set_dostime(archive.get(), index, 0, 0x21, 0);
  }
  if (zip_close(archive.get()) != 0) return get_error();
  std::ignore = archive.release();  // zip_close freed it.
  return absl::OkStatus();
}

}  // namespace slideaug
