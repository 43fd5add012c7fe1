#include "cli/trainer_process.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <iostream>
#include <string_view>
#include <vector>

#include "cli/bundled_files.h"
#include "core/base/status.h"

namespace slideaug {
namespace {

constexpr int kExecFailureExitCode = 127;

std::vector<std::string> BuildEnvironment(const std::string& token) {
  constexpr std::string_view kTokenPrefix = "SLIDEAUG_TOKEN=";
  std::vector<std::string> environment;
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    if (token.empty() || !std::string_view(*entry).starts_with(kTokenPrefix))
      environment.emplace_back(*entry);
  }
  if (!token.empty()) environment.push_back(absl::StrCat(kTokenPrefix, token));
  return environment;
}

// The result points into `strings`, and ends in a null pointer.
std::vector<char*> ToPointerArray(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  for (size_t index = 0; index < strings.size(); ++index) pointers[index] = strings[index].data();
  return pointers;
}

}  // namespace

absl::Status RunTrainerProcess(std::span<const std::string> arguments, const std::string& token) {
  const std::string program_path = GetInstallationPrefix() / "bin/slideaug-trainer";
  if (access(program_path.c_str(), X_OK) != 0) {
    return absl::ErrnoToStatus(
        errno, program_path + ": cannot be run; install slideaug-trainer beside slideaug");
  }
  std::vector<std::string> command = {program_path};
  command.append_range(arguments);
  std::vector<std::string> environment = BuildEnvironment(token);
  const std::vector<char*> argv = ToPointerArray(command);
  const std::vector<char*> envp = ToPointerArray(environment);
  std::cout << std::flush;

  // posix_spawn cannot set a parent-death signal. Without one, a trainer whose parent was killed
  // would keep the lock on its output, and the same command could not resume.
  const pid_t parent_id = getpid();
  const pid_t child_id = fork();
  if (child_id < 0) return absl::ErrnoToStatus(errno, program_path + ": cannot be run");
  if (child_id == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (getppid() == parent_id) execve(argv[0], argv.data(), envp.data());
    _exit(kExecFailureExitCode);
  }
  int wait_status = 0;
  while (waitpid(child_id, &wait_status, 0) != child_id) {
    if (errno != EINTR) return absl::ErrnoToStatus(errno, program_path);
  }
  if (wait_status == 0) return absl::OkStatus();
  return absl::InternalError(
      WIFEXITED(wait_status)
          ? absl::StrCat("slideaug-trainer failed with exit code ", WEXITSTATUS(wait_status))
          : absl::StrCat("slideaug-trainer was terminated by signal ", WTERMSIG(wait_status)));
}

}  // namespace slideaug
