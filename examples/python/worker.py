"""Squares numbers: oncewire work --queue squares --keep --connect HOST:PORT -- python3 worker.py"""

import json
import sys


def handle(payload: str) -> dict[str, str]:
    """Does one job, and returns its answer."""
    try:
        number = int(payload)
    except ValueError as error:
        return {"outcome": "reject", "reason": str(error)}
    print(f"{number} squared is {number**2}", file=sys.stderr)
    return {"outcome": "complete"}


for line in sys.stdin.buffer:
    job = json.loads(line)
    print(json.dumps(handle(job.get("payload", ""))), flush=True)
