"""One process's part in a stream between two Python programs. It talks with the harness as `seat.rs` does.

Each library is used in its plainest quick way: one call to send a message, and a loop to take them.
The same code makes and checks the messages for all of them.
"""

import json
import mmap
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

Send = Callable[[bytes], object]
Receive = Iterator[list[bytes]]

BURST = 100


@dataclass
class Seat:
    library: str
    is_producer: bool
    size: int
    port: int
    server_port: int
    warm_up_ns: int
    duration_ns: int
    # How many messages may be on their way, and the file in which the consumer notes its count.
    window: int | None
    window_file: str


def oncewire_sender(seat: Seat) -> Send:
    import oncewire

    node = oncewire.Node("producer", connect=f"127.0.0.1:{seat.port}")
    node.next_event()
    return node.producer("out", size=8 << 20, expect="consumer").append


def oncewire_receiver(seat: Seat) -> Receive:
    import oncewire

    consumer = oncewire.Node("consumer", listen=f"127.0.0.1:{seat.port}").consumer("consumer")

    def batches() -> Receive:
        for delivery in consumer:
            with delivery:
                yield [op.payload for op in delivery]

    return batches()


def pyzmq_sender(seat: Seat) -> Send:
    import zmq

    socket: zmq.SyncSocket = zmq.Context.instance().socket(zmq.PUSH)
    socket.sndhwm, socket.reconnect_ivl = (4 << 20) // seat.size, 5
    socket.connect(f"tcp://127.0.0.1:{seat.port}")
    return socket.send


def pyzmq_receiver(seat: Seat) -> Receive:
    import zmq

    socket: zmq.SyncSocket = zmq.Context.instance().socket(zmq.PULL)
    socket.rcvhwm = (4 << 20) // seat.size
    socket.bind(f"tcp://127.0.0.1:{seat.port}")
    # Messages are sent in whole bursts.
    return iter(lambda: [socket.recv() for _ in range(BURST)], None)


def pika_sender(seat: Seat) -> Send:
    import pika

    channel = pika.BlockingConnection(
        pika.ConnectionParameters("127.0.0.1", seat.server_port)
    ).channel()
    return lambda message: channel.basic_publish("out", "", message)


def pika_receiver(seat: Seat) -> Receive:
    import pika

    connection = pika.BlockingConnection(pika.ConnectionParameters("127.0.0.1", seat.server_port))
    arrived: list[bytes] = []
    connection.channel().basic_consume("out-0", lambda *it: arrived.append(it[3]), auto_ack=True)

    def batches() -> Receive:
        while True:
            connection.process_data_events(time_limit=1)
            yield arrived
            arrived.clear()

    return batches()


LIBRARIES = {
    "oncewire": (oncewire_sender, oncewire_receiver),
    "pyzmq": (pyzmq_sender, pyzmq_receiver),
    "pika": (pika_sender, pika_receiver),
}


class Player:
    def __init__(self, seat: Seat) -> None:
        self.seat = seat
        self.noise = bytes(index % 251 for index in range(seat.size - 8))
        self.counts = {"seen": 0, "measured": 0, "misplaced": 0, "corrupt": 0, "digest": 0}
        self.is_ready = False
        self.sent: int | None = None
        self.start_ns: queue.Queue[int] = queue.Queue()
        with Path(seat.window_file).open("a+b") as file:
            file.truncate(8)
            self.taken = memoryview(mmap.mmap(file.fileno(), 8)).cast("Q")

    def answer(self) -> None:
        for line in sys.stdin:
            if line.strip():
                self.start_ns.put(int(line))
            tally = {"is_ready": self.is_ready, "sent": self.sent, "counts": self.counts}
            print(json.dumps(tally | {"latency_us": []}), flush=True)
        os._exit(0)

    def await_span(self) -> range:
        self.is_ready = True
        first = self.start_ns.get() + self.seat.warm_up_ns
        return range(first, first + self.seat.duration_ns)

    def produce(self, send: Send) -> None:
        span, noise, window, sent = self.await_span(), self.noise, self.seat.window, 0
        while time.monotonic_ns() < span.stop:
            if window is not None and sent + BURST > self.taken[0] + window:
                time.sleep(0.0002)
                continue
            for index in range(sent, sent + BURST):
                send(index.to_bytes(8, "little") + noise)
            sent += BURST
        self.sent = sent

    def consume(self, batches: Receive) -> None:
        span, noise, counts, seen = self.await_span(), self.noise, self.counts, 0
        for batch in batches:
            for message in batch:
                if message != seen.to_bytes(8, "little") + noise:
                    counts["misplaced" if message[8:] == noise else "corrupt"] += 1
                seen += 1
            if time.monotonic_ns() in span:
                counts["measured"] += len(batch)
            counts["seen"] = self.taken[0] = seen


def main() -> None:
    seat = Seat(**json.loads(sys.argv[1]))
    player, (sender, receiver) = Player(seat), LIBRARIES[seat.library]
    threading.Thread(target=player.answer, daemon=True).start()
    if seat.is_producer:
        send = sender(seat)
        player.produce(send)
        threading.Event().wait()
    else:
        player.consume(receiver(seat))


if __name__ == "__main__":
    main()
