"""What the tests share. They run against the installed package."""

import socket
import subprocess
import sys
import time
from pathlib import Path

# Only a failing test waits this long.
LONG = 60
ROOT = Path(__file__).parents[3]
COMMAND = str(Path(sys.executable).with_name("oncewire"))


def eventually(condition):
    deadline = time.monotonic() + LONG
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def take(consumer, count):
    """Commits deliveries until it has had so many ops, and returns those."""
    ops = []
    while len(ops) < count:
        with consumer.next(LONG) as delivery:
            ops += delivery
    return ops


def run_python(source, **options):
    """Runs a program that must succeed, and returns its output."""
    return subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", "-c", source],
        check=True,
        stdout=subprocess.PIPE,
        text=True,
        timeout=LONG,
        **options,
    ).stdout


def held_address():
    """An address on which a server can listen, and a socket that keeps its port from other tests."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{holder.getsockname()[1]}", holder
