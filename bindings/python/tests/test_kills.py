"""Python with the other languages, while processes are killed."""

import json
import random
import shlex
import subprocess
import sys

from support import COMMAND, LONG, ROOT, eventually, held_address, take

import oncewire

PRODUCER = """
import os, sys, time, oncewire
with oncewire.Node('shop', listen=sys.argv[1]) as node:
    orders = node.producer('orders', 'ring', size=1 << 16, expect=['relay', 'copy'])
    while not os.path.exists('stop'):
        if orders.append(str(orders.appended + 1)) % 20 == 0:
            time.sleep(0.001)
    orders.wait(orders.appended, 'durable')
    print(orders.appended, flush=True)
"""


def test_a_python_producer_reaches_a_c_consumer_through_the_command(start, tmp_path):
    """It needs the C library, installed where pkg-config finds it."""

    def pkg_config(*options):
        return shlex.split(subprocess.check_output(["pkg-config", *options, "oncewire"], text=True))

    flags = [*pkg_config("--cflags", "--libs"), f"-Wl,-rpath,{pkg_config('--variable=libdir')[0]}"]
    source = ROOT / "bindings/c/examples/archive.c"
    subprocess.run(["cc", source, "-o", "archive", *flags], check=True, cwd=tmp_path)

    (shop, _shop_port), (relay, _relay_port) = held_address(), held_address()
    programs = [
        [sys.executable, "-c", PRODUCER, shop],
        [COMMAND, "relay", "--name", "relay", "--dir", "copies", "--ring-size", "64KiB"]
        + ["--expect", "archive", "--connect", shop, "--listen", relay],
        ["./archive", "archive", relay],
        [COMMAND, "recv", "--consumer", "copy", "--out", "copy.txt", "--connect", shop],
    ]
    running = [start(*program, stdout=subprocess.PIPE) for program in programs]
    archive, chance = tmp_path / "archive.txt", random.Random(1)
    archive.touch()
    for victim in chance.sample(list(range(len(programs))) * 5, 20):
        goal = archive.stat().st_size + chance.randrange(10_000, 40_000)
        eventually(lambda goal=goal: archive.stat().st_size > goal)
        assert running[victim].poll() is None
        running[victim].kill()
        running[victim].wait()
        running[victim] = start(*programs[victim], stdout=subprocess.PIPE)

    (tmp_path / "stop").touch()
    count = int(running[0].communicate(timeout=LONG)[0])
    expected = "".join(f"{seq}\n" for seq in range(1, count + 1))
    eventually(lambda: archive.stat().st_size >= len(expected))
    assert archive.read_text() == expected
    assert (tmp_path / "copy.txt").read_text() == expected


def test_a_writers_ops_enter_a_replica_set_once_although_its_leader_is_killed(start, tmp_path):
    held = {name: held_address() for name in "abc"}
    addresses = [address for address, _ in held.values()]
    which_set = ["--producer", "ledger", "--arbiter", f"sqlite:{tmp_path}/arbiter.db"]
    common = [*which_set, "--from", "till-*", "--expect", "audit", "--ring-size", "1MiB"]
    common += [f"--member={name}={address}" for name, (address, _) in held.items()]
    members = {
        name: start(COMMAND, "replica", *common, "--node", name, "--ring", name, "--listen", at)
        for name, (at, _) in held.items()
    }

    def state():
        return json.loads(subprocess.check_output([COMMAND, "members", *which_set, "--json"]))

    with oncewire.Node("till", connect=addresses) as node:
        till = node.producer("till-1", tmp_path / "till", size=1 << 20, expect="ledger")
        till.wait(till.append("1"), "durable", consumers="ledger", timeout=LONG)
        eventually(lambda: len(state()["standbys"]) == 2)
        leader = members[state()["leader"]]
        for number in range(2, 2001):
            till.append(str(number))
            if number == 1000:
                leader.kill()
        till.wait(2000, "durable", consumers="ledger", timeout=LONG)
        ops = take(node.consumer("audit", "ledger"), 2000)
    assert [int(op.payload) for op in ops] == list(range(1, 2001))
