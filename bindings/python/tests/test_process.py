"""Signals, forks, the end of the interpreter, and the command."""

import signal
import subprocess
import sys

import pytest
from support import COMMAND, LONG, eventually, run_python

WAITS = [
    "node.consumer('c', 'nothing').next()",
    "producer.append(bytes(3000))",
    "producer.wait(1)",
    "node.worker('q').next()",
    "node.caller('s').call('', timeout=600)",
    "node.service('s').next()",
    "asyncio.run(producer.wait_async(1))",
]


@pytest.mark.parametrize("wait", WAITS)
def test_other_threads_run_during_a_wait_and_ctrl_c_ends_it(wait):
    # With so long an interval, the other thread gets the GIL only if the wait lets go of it.
    program = f"""
import asyncio, os, signal, sys, threading, oncewire
signal.signal(signal.SIGINT, signal.default_int_handler)
node = oncewire.Node('desk')
producer = node.producer('p', size=4096, expect='absent')
producer.append(bytes(3000))
sys.setswitchinterval(1000)
is_waiting = threading.Event()
threading.Thread(target=lambda: is_waiting.wait() and os.kill(os.getpid(), signal.SIGINT)).start()
try:
    is_waiting.set()
    {wait}
    print('returned')
except KeyboardInterrupt:
    print('interrupted at', producer.appended)
"""
    assert run_python(program) == "interrupted at 1\n"


def test_a_child_of_a_fork_gets_errors_and_leaves_its_parent_whole(tmp_path):
    program = """
import os, sys, oncewire
if os.fork() == 0:
    with oncewire.Node('early') as node:
        print(node.producer('p').append('no node ran at this fork'))
    sys.exit()
os.wait()
with oncewire.Node('desk') as node:
    producer, consumer = node.producer('p', 'ring', size=1 << 16), node.consumer('c')
    producer.append('before')
    delivery = consumer.next()
    if os.fork() == 0:
        uses = [lambda: producer.append('child'), consumer.next, delivery.commit, node.status,
                producer.close, lambda: producer.wait_async(1), lambda: oncewire.Node('late')]
        for use in uses:
            try:
                use()
            except oncewire.ForkError as error:
                print('spawn' in str(error))
        sys.exit()
    assert os.wait()[1] == 0
    delivery.abandon()
    seq, seen = producer.append('after'), []
    while len(seen) < seq:
        with consumer.next() as delivery:
            seen += [op.payload.decode() for op in delivery]
    print(*seen)
"""
    assert run_python(program, cwd=tmp_path) == "1\n" + "True\n" * 7 + "before after\n"


def test_the_interpreter_ends_cleanly_with_threads_waiting_and_nothing_closed():
    program = """
import threading, oncewire
node = oncewire.Node('desk')
node.producer('p').append('tea')
unsettled = node.consumer('held').next()
for wait in [node.consumer('c', 'nothing').next, node.worker('q').next, node.service('s').next]:
    threading.Thread(target=wait, daemon=True).start()
print('done')
"""
    assert run_python(program) == "done\n"


@pytest.mark.parametrize("command", [[COMMAND], [sys.executable, "-m", "oncewire"]])
def test_the_command_starts_more_of_itself_and_has_its_exit_statuses(command):
    load = subprocess.run(
        [*command, "load", "--seconds", "0.2"], check=False, capture_output=True, text=True
    )
    assert load.returncode == 0, load.stderr
    wrong = subprocess.run([*command, "lode"], check=False, capture_output=True, text=True)
    assert (wrong.returncode, "Usage: oncewire" in wrong.stderr) == (2, True)


def test_the_command_does_jobs_and_stops_cleanly_at_ctrl_c(near, start, tmp_path):
    near.queue("q", tmp_path / "q")
    near.producer("p").append("tea")
    link = ["--connect", near.addresses[0]]
    work = start(COMMAND, "work", "--queue", "q", *link, "--", "cp", "/dev/stdin", "done")
    eventually((tmp_path / "done").exists)
    work.send_signal(signal.SIGINT)
    assert work.wait(LONG) == 0
    assert (tmp_path / "done").read_text() == "tea"


def test_a_child_that_is_forked_straight_after_a_close_can_run_a_node(tmp_path):
    program = """
import os, oncewire
for _ in range(10):
    with oncewire.Node('desk', listen='127.0.0.1:0', admin=True) as node:
        parts = [node.producer('p', 'ring', size=1 << 20), node.consumer('c', start='latest'),
                 node.service('s'), node.caller('s'), node.queue('q', 'queue', 'none'), node.worker('q')]
        parts[0].wait(parts[0].append('tea'), 'synced')
    if os.fork() == 0:
        oncewire.Node('child').close()
        os._exit(0)
    print(os.wait()[1], end='')
"""
    assert run_python(program, cwd=tmp_path) == "0" * 10
