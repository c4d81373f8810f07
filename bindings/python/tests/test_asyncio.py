"""The `_async` methods."""

import asyncio
import gc
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import LONG

import oncewire


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, LONG))


async def despite_cancellations(start, chance):
    """Keeps cancelling a wait at random moments, and beginning it again, until one attempt is too quick."""
    while True:
        task = asyncio.ensure_future(start())
        for _ in range(chance.randrange(4)):
            await asyncio.sleep(0)
        if not task.cancel():
            return task.result()
        await asyncio.wait([task])
        assert task.cancelled()


def test_appends_and_deliveries_that_are_cancelled_lose_and_repeat_nothing(near, far):
    producer, consumer = near.producer("p", size=4096), far.consumer("c")
    count, chance, seen = 3000, random.Random(1), []

    async def produce():
        for number in range(count):
            await despite_cancellations(lambda n=number: producer.append_async(str(n)), chance)
        assert await producer.wait_async(count, "durable") is None

    async def consume():
        while len(seen) < count:
            with await despite_cancellations(consumer.next_async, chance) as delivery:
                seen.extend(int(op.payload) for op in delivery)

    async def both():
        await asyncio.gather(produce(), consume())

    run(both())
    assert seen == list(range(count))


def test_a_thousand_calls_overlap_on_one_thread_and_one_descriptor(near, far):
    service, caller = near.service("echo", concurrency=8), far.caller("echo")

    async def serve():
        async for request in service:
            request.reply(request.payload)

    async def main():
        serving = asyncio.create_task(serve())
        assert await caller.call_async("first") == b"first"
        descriptors = len(os.listdir("/proc/self/fd"))
        calls = asyncio.gather(*(caller.call_async(str(n)) for n in range(1000)))
        await asyncio.sleep(0)
        assert len(os.listdir("/proc/self/fd")) <= descriptors
        assert [int(reply) for reply in await calls] == list(range(1000))
        service.close()
        await serving

    run(main())


def test_tasks_share_a_worker_until_it_is_drained(near, far, tmp_path):
    queue, jobs, worker = near.queue("q", tmp_path), near.producer("p"), far.worker("q")

    async def work():
        async for job in worker:
            await job.complete(job.payload * 2).wait_async()

    async def main():
        workers = asyncio.gather(*(work() for _ in range(4)))
        ids = [await jobs.append_job_async(str(n)) for n in range(40)]
        assert [await queue.result_async(it) for it in ids] == [b"%d" % n * 2 for n in range(40)]
        await worker.drain_async()
        await workers

    run(main())


def test_a_close_ends_the_waits_and_a_finished_loop_leaves_no_descriptor():
    async def main():
        node = oncewire.Node("desk")
        consumer = node.consumer("c")
        waits = [asyncio.create_task(it) for it in [consumer.next_async(), node.next_event_async()]]
        await asyncio.sleep(0)
        node.close()
        for wait in waits:
            with pytest.raises(oncewire.ClosedError):
                await wait

    def sockets():
        gc.collect()
        return sum("socket" in os.path.realpath(it.path) for it in os.scandir("/proc/self/fd"))

    before = sockets()
    for _ in range(5):
        run(main())
    assert sockets() <= before


@pytest.mark.parametrize("closed", ["producer", "node"])
def test_a_close_ends_a_suspended_wait_and_lets_go_of_the_ring(near, far, tmp_path, closed):
    async def main():
        producer = near.producer("p", tmp_path, size=1 << 16, expect="absent")
        waiting = asyncio.create_task(producer.wait_async(producer.append("tea")))
        await asyncio.sleep(0)
        (producer if closed == "producer" else near).close()
        assert far.producer("p", tmp_path, size=1 << 16).appended == 1
        with pytest.raises(oncewire.ClosedError):
            await waiting

    asyncio.run(main())


def test_a_cancelled_task_costs_its_job_no_attempt(near, tmp_path):
    queue, worker = near.queue("q", tmp_path, "p", attempts=1), near.worker("q")
    job_id = near.producer("p").append_job("tea")
    with pytest.raises(asyncio.CancelledError), worker.next(LONG):
        raise asyncio.CancelledError
    job = worker.next(LONG)
    job.complete("done")
    assert (job.attempt, queue.result(job_id, LONG)) == (1, b"done")


def test_a_cancelled_call_is_not_handed_to_its_service(near):
    services = {name: near.service(name) for name in "ab"}
    callers = {name: near.caller(name) for name in "ab"}

    async def echo(name, payload):
        call = asyncio.create_task(callers[name].call_async(payload, timeout=LONG))
        request = await services[name].next_async()
        request.reply(request.payload)
        assert request.payload == payload
        await call

    async def main():
        await echo("a", b"first")
        cancelled = asyncio.create_task(callers["a"].call_async("cancelled", timeout=LONG))
        # Each of these takes the node's loop more steps than what was sent before it.
        await echo("b", b"the call has arrived")
        cancelled.cancel()
        await echo("b", b"its cancellation has arrived")
        await echo("a", b"wanted")

    asyncio.run(main())


def test_loops_on_several_threads_share_a_producer(near, far):
    producer, consumer = near.producer("p", size=4096), far.consumer("c")
    expected = {name: [f"{name}{n}".encode() for n in range(500)] for name in "abc"}
    seen = []

    async def produce(payloads):
        for payload in payloads:
            await producer.append_async(payload)

    async def consume():
        while len(seen) < 1500:
            with await consumer.next_async() as delivery:
                seen.extend(op.payload for op in delivery.ops)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(run, [consume(), *map(produce, expected.values())]))
    for name, payloads in expected.items():
        assert [payload for payload in seen if payload.startswith(name.encode())] == payloads
