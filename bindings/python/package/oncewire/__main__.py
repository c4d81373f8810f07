"""The `oncewire` command, which the package carries."""

import os
import signal
import sys

from oncewire._native import run_command


def main() -> int:
    """Runs the command in this process, and returns its exit status."""
    # The command handles Ctrl-C by itself, and would otherwise end in a KeyboardInterrupt.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    launcher = [sys.executable, os.path.abspath(sys.argv[0])]
    return run_command(["oncewire", *sys.argv[1:]], launcher)


if __name__ == "__main__":
    sys.exit(main())
