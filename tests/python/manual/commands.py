"""Checks the subcommands, flags and targets of shell text without running it."""

import re
import shlex
from functools import cache
from itertools import groupby
from pathlib import Path

from program import PROGRAM, REPOSITORY_ROOT, TRAINER, run_tool

PROGRAMS = {"slideaug": PROGRAM, "slideaug-trainer": TRAINER}
FLAG_PATTERN = re.compile(r"(?<![\w-])--[a-z][\w-]*")


def split_commands(text):
    """Returns the words of each simple command, without leading keywords and assignments."""
    commands = []
    for line in text.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=";&|")
        lexer.whitespace_split = True
        try:
            tokens = list(lexer)
        except ValueError:  # A quoted string or a here-document spans lines.
            continue
        for is_separator, group in groupby(tokens, lambda token: token in (";", "&", "&&", "|")):
            words = list(group)
            while words and re.fullmatch(r"do|then|\w+=.*", words[0]):
                del words[0]
            if words and not is_separator:
                commands.append(words)
    return commands


@cache
def _read_help(program, *subcommand):
    return run_tool(program, *subcommand, "--help")


def list_subcommands(program_name):
    subcommands_help = _read_help(PROGRAMS[program_name]).partition("SUBCOMMANDS:")[2]
    return re.findall(r"^  ([a-z][\w-]*)", subcommands_help, re.MULTILINE)


def list_flags(program_name, subcommand):
    flags = set(FLAG_PATTERN.findall(_read_help(PROGRAMS[program_name], subcommand)))
    if (program_name, subcommand) == ("slideaug", "study"):
        flags |= list_flags("slideaug-trainer", "study")
    return flags


def list_script_flags(*paths):
    return {flag for path in paths for flag in FLAG_PATTERN.findall(path.read_text())}


def _list_valid_flags(name, arguments):
    """Asserts that the subcommand or module exists. Returns None for an unknown program."""
    if name in PROGRAMS and arguments and arguments[0].islower() and arguments[0][0] != "-":
        assert arguments[0] in list_subcommands(name), f"{name} has no command {arguments[0]}"
        return list_flags(name, arguments[0])
    if name == "python" and arguments[:1] == ["-m"] and arguments[1].startswith("bench."):
        module_path = REPOSITORY_ROOT / f"{arguments[1].replace('.', '/')}.py"
        return list_script_flags(module_path, REPOSITORY_ROOT / "bench/timing.py")
    return None


def check_commands(text):
    for program, *arguments in split_commands(text):
        name = Path(program).name
        if name == "make":
            makefile = (REPOSITORY_ROOT / "Makefile").read_text()
            targets = {word for word in arguments if re.fullmatch(r"[a-z][a-z-]*", word)}
            unknown_targets = targets - set(re.findall(r"^([a-z-]+):", makefile, re.MULTILINE))
            assert not unknown_targets, f"the Makefile has no target {unknown_targets}"
        elif (valid_flags := _list_valid_flags(name, arguments)) is not None:
            flags = {word.partition("=")[0] for word in arguments if word.startswith("--")}
            unknown_flags = flags - valid_flags
            assert not unknown_flags, f"`{name} {shlex.join(arguments)}` has {unknown_flags}"
