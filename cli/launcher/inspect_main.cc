// libexec/slideaug-inspect: runs `inspect` without loading LibTorch.

#include "cli/flags/command_line.h"

// NOLINTNEXTLINE(bugprone-exception-escape): only an invalid flag definition throws
int main(int argc, char** argv) {
  return slideaug::RunCommandLine(argc, argv, {.inspect = slideaug::RunInspectCommand});
}
