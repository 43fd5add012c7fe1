#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/base/files.h"

namespace slideaug {

struct OutputOptions {
  // --overwrite: permits replacing files that the same command did not write.
  bool overwrite = false;
  // The files that the command reads. They are never replaced, under any name, even if `overwrite`
  // is set. Paths that do not exist are ignored.
  std::vector<Path> input_paths;
};

// Identifies the command that writes a file.
struct OutputOrigin {
  // A digest (core/base/digest.h) of the command's name, its settings, and the contents of the
  // inputs that determine this file. It is recorded in an extended attribute of the file. If empty,
  // nothing is recorded and no record matches.
  std::string command_digest;
  // Optional, for formats with metadata: returns whether the existing file says that this command
  // wrote it. Unlike the extended attribute, metadata survives copying and works on every file
  // system.
  std::function<bool(const Path&)> has_matching_metadata;
};

// Writes the outputs of one command, and holds a lock on them until the last copy is destroyed.
// Files appear complete or not at all. The lock and the unfinished files are in one hidden
// directory, which is removed on destruction, on SIGINT and SIGTERM, or by the next run. Errors
// include the path. Thread-safe.
class OutputWriter {
 public:
  // Locks the file `path`. The writer may also write files that belong to it, in the same
  // directory. Other runs may write other files there. Fails at once if another run holds the lock.
  static absl::StatusOr<OutputWriter> LockFile(const Path& path, const OutputOptions& options);
  // Locks `directory`, for writing files at any depth under it.
  static absl::StatusOr<OutputWriter> LockDirectory(const Path& directory,
                                                    const OutputOptions& options);

  // Returns whether `path` was written with `command_digest` and has not been modified since.
  static bool HasRecord(const Path& path, const std::string& command_digest);

  // Succeeds if `path` does not exist, `origin` wrote it, or `overwrite` is set. Otherwise fails
  // with ALREADY_EXISTS. An input or a directory is INVALID_ARGUMENT. Call it before work that is
  // too long to discard.
  absl::Status ValidateReplaceable(const Path& path, const OutputOrigin& origin) const;

  // Calls `write_file` with a temporary path that has the file name of `path`, then moves that
  // file, and any other that `write_file` created beside it, to the directory of `path`. Each must
  // pass ValidateReplaceable, or have the same bytes as the existing file, which is then kept.
  // Creates missing directories.
  absl::Status Write(const Path& path, const OutputOrigin& origin,
                     absl::FunctionRef<absl::Status(const Path&)> write_file) const;

 private:
  struct State;
  explicit OutputWriter(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace slideaug
