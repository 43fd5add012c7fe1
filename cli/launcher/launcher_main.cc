// bin/slideaug: validates the command line, and executes the program that has the command.

#include "cli/flags/command_line.h"

// NOLINTNEXTLINE(bugprone-exception-escape): only an invalid flag definition throws
int main(int argc, char** argv) { return slideaug::RunCommandLine(argc, argv, {}); }
