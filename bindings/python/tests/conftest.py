import subprocess

import pytest

import oncewire


@pytest.fixture
def near():
    with oncewire.Node("near", listen="127.0.0.1:0") as node:
        yield node


@pytest.fixture
def far(near):
    with oncewire.Node("far", connect=near.addresses) as node:
        yield node


@pytest.fixture
def start(tmp_path):
    """Starts processes in the test's directory, and kills them at its end."""
    processes = []

    def start(*arguments, **options):
        processes.append(subprocess.Popen(arguments, cwd=tmp_path, **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()
