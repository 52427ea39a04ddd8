"""Finds the lines with which a benchmark, its launcher or a scheduler reports that a run died.

Warnings are left out on purpose: healthy runs print `NCCL WARN` and `srun: error` too.
"""

import re

from gradwire.units import printable

# Each pattern starts with plain text, which `re` finds much faster than one of many alternatives.
_CRASH_MESSAGES = (
    # nccl-tests, OSU and the GPU runtimes
    r"Test (?:\w{1,12} )?failure",
    r"Test timeout \(",
    r"Failed[:,] (?:NCCL|RCCL|MPI|Cuda|CUDA|HIP) error",
    r"DATA VALIDATION ERROR",
    r"Could Not Allocate Memory",
    r"Memory access fault by GPU",
    r"terminate called ",
    # Signals, as the shell, UCX and the launchers report them
    r"Segmentation fault",
    r"zsh: (?:segmentation fault|bus error|abort|killed|terminated)",
    r"Bus error",
    r"Illegal instruction",
    r"Floating point exception",
    r"core dumped",
    r"Caught signal \d",
    r"Process received signal",
    r"UCX FATAL",
    r"exited on signal \d",
    # Open MPI 5 breaks that sentence into two lines.
    r"noticed that process rank \d",
    r"died from signal \d",
    # These are common words, so they count only at a line's start or after a process id.
    *(
        rf"{word}(?:(?<![^\n]{word})$|(?<=\d {word})(?: |$))"
        for word in ("Killed", "Terminated", "Aborted")
    ),
    r"\^C(?<![a-z] \^C)",
    # Open MPI, MPICH and their relatives
    r"MPI_ABORT was invoked",
    r"called MPI_Abort",
    r"An error occurred in MPI_",
    r"Fatal error in (?:P?MPI|internal)_",
    r"BAD TERMINATION",
    r"Primary job terminated normally, but",
    r"exited with (?:non-zero status|(?:exit )?code [1-9])",
    r"has exited due to process rank",
    r"RTE (?:has lost communication|was unable to reliably start)",
    r"daemon has unexpectedly failed",
    r"was unable to launch the specified application",
    r"time limit for job execution has been reached",
    r"APPLICATION TIMED OUT",
    # Slurm, PBS, LSF, Flux and Kubernetes
    r"srun: error: \S{1,100} tasks? [\d,-]{1,200}: ",
    r"srun: error: Node failure",
    r"Job step aborted",
    r"CANCELLED AT",
    r"Detected \d{1,9} oom[-_]kill event",
    r"PBS: job killed",
    r"TERM_(?:RUNLIMIT|MEMLIMIT|OWNER|ADMIN):",
    r"job\.exception",
    r"command terminated with exit code [1-9]",
)
_PATTERNS = [re.compile(message, re.MULTILINE) for message in _CRASH_MESSAGES]
_MOST_QUOTED, _LONGEST_QUOTE = 3, 200


def crash_lines(lines: list[str]) -> set[str]:
    """Returns those of the lines that report a crash, a timeout or a killed job."""
    text, reports = "\n".join([*lines, ""]), set()
    for pattern in _PATTERNS:
        end = 0
        while match := pattern.search(text, end):
            end = text.index("\n", match.start())
            reports.add(text[text.rfind("\n", 0, match.start()) + 1 : end])
    return reports


def describe_crash(lines: list[str]) -> str:
    """Returns a sentence that quotes the first few lines about a crash."""
    # A shell repeats the command that died, and the variables in it may be secrets.
    first = [
        re.sub(r"(?<=\w)=\S+", "=...", line) for line in [*dict.fromkeys(lines)][:_MOST_QUOTED]
    ]
    quotes = ", then ".join(f'"{printable(line[:_LONGEST_QUOTE])}"' for line in first)
    return f"A run ends in a failure. The log says: {quotes}"
