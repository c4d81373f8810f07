"""Producers and consumers."""

import array
import gc
import math
import subprocess
import threading
import urllib.request

import pytest
from support import COMMAND, LONG, eventually, take

import oncewire


def test_every_kind_of_payload_arrives_with_its_key_and_headers(near, far):
    producer = near.producer("p")
    for payload in [b"\0\xff", "tè", bytearray(b"ab"), memoryview(b"abcd")[::2], array.array("B")]:
        producer.append(payload)
    producer.append_group([b"6", "7"])
    assert producer.append("8", key="k", headers={"colour": "green", "size": b"\1"}) == 8
    ops = take(far.consumer("c", "p"), 8)
    expected = [b"\0\xff", "tè".encode(), b"ab", b"ac", b"", b"6", b"7", b"8"]
    assert [(op.producer, op.seq, op.payload) for op in ops] == [
        ("p", seq, payload) for seq, payload in enumerate(expected, 1)
    ]
    assert (ops[0].key, ops[0].headers) == (None, {})
    assert (ops[7].key, ops[7].headers) == (b"k", {"colour": b"green", "size": b"\1"})
    producer.wait(8, "durable", consumers="c", timeout=LONG)


def test_payloads_outlive_their_buffers_and_their_nodes(near, far):
    producer, count = near.producer("p", size=4096), 20_000
    appender = threading.Thread(target=lambda: [producer.append(str(n)) for n in range(count)])
    appender.start()
    ops = take(far.consumer("c"), count)
    appender.join()
    near.close()
    far.close()
    gc.collect()
    assert [int(op.payload) for op in ops] == list(range(count))


def test_ops_come_again_unless_committed_and_go_on_from_a_checkpoint(near, far):
    producer, consumer = near.producer("p"), far.consumer("c")
    producer.append("one")
    with pytest.raises(ZeroDivisionError):
        for delivery in consumer:
            with delivery:
                assert not delivery.ops or 1 / 0
    delivery = consumer.next(LONG)
    with pytest.raises(oncewire.UsageError, match="commit or abandon"):
        consumer.next(LONG)
    delivery.abandon()
    with pytest.raises(oncewire.ClosedError, match="settled already"):
        delivery.commit()
    for delivery in consumer:
        delivery.commit()
        if delivery.ops:
            break
    assert [op.payload for op in delivery] == [b"one"]

    producer.append("two")
    take(consumer, 1)
    producer.append("three")
    consumer.next(LONG).resume_from(delivery.checkpoint)
    assert [op.seq for op in take(consumer, 2)] == [2, 3]
    consumer.close()
    assert list(consumer) == []
    again = far.consumer("c", checkpoint=delivery.checkpoint)
    assert [op.seq for op in take(again, 2)] == [2, 3]


def test_a_ring_is_let_go_at_a_close_and_goes_on_where_it_was(tmp_path):
    with oncewire.Node("shop") as node:
        first = node.producer("p", tmp_path, size=1 << 16, expect=["c"])
        first.append("one")
        with oncewire.Node("rival") as rival, pytest.raises(oncewire.RingError, match="in use"):
            rival.producer("p", tmp_path)
        first.close()
        second = node.producer("p", tmp_path, size=1 << 16, release="eager")
        second.append("two")
    with oncewire.Node("shop") as node:
        assert node.producer("p", str(tmp_path), size=1 << 16).appended == 2
        assert [op.payload for op in take(node.consumer("c"), 2)] == [b"one", b"two"]
    for producer in [first, second]:
        with pytest.raises(oncewire.ClosedError):
            producer.append("late")


def test_a_halt_is_raised_once_and_other_producers_go_on(near, far):
    consumer, producer = far.consumer("c"), near.producer("p")
    producer.append("old history")
    take(consumer, 1)
    producer.close()
    near.producer("p").append("new history")
    with pytest.raises(oncewire.HaltedError, match='"p"'):
        take(consumer, 1)
    near.producer("other").append("fine")
    assert take(consumer, 1)[0].payload == b"fine"


def test_mistakes_raise_what_python_would_expect(near):
    producer = near.producer("p", size=4096, expect="absent")
    producer.append(bytes(3000))
    mistakes = [
        (ValueError, "not an address", lambda: oncewire.Node("n", connect="nowhere")),
        (ValueError, "plaintext", lambda: oncewire.Node("n", listen="0.0.0.0:0")),
        (ValueError, "no.pem", lambda: oncewire.Tls("no.pem", "no.key")),
        (ValueError, "already has", lambda: near.producer("p")),
        (ValueError, "choose from", lambda: near.producer("q", size=1)),
        (ValueError, "damaged", lambda: near.consumer("c", checkpoint=b"\1rubbish")),
        (ValueError, "choose from", lambda: producer.wait(1, "eaten")),
        (ValueError, "not been appended", lambda: producer.wait(2)),
        (ValueError, "0 or more", lambda: producer.wait(1, timeout=math.nan)),
        (TypeError, "bytes or str, not int", lambda: producer.append(7)),
        (TypeError, None, lambda: producer.append_group("abc")),
        (oncewire.TooLargeError, "split it", lambda: producer.append(bytes(5000))),
        (TimeoutError, "nothing was appended", lambda: producer.append(bytes(3000), timeout=0)),
        (TimeoutError, "op 1 to be committed", lambda: producer.wait(1, timeout=0.01)),
    ]
    for kind, words, mistake in mistakes:
        with pytest.raises(kind, match=words):
            mistake()
    assert producer.appended == 1
    assert producer.forget("absent")


def test_links_can_be_encrypted_with_the_commands_certificates(tmp_path):
    def tls(name):
        subprocess.run([COMMAND, "cert", "--dir", tmp_path, name], check=True)
        files = [tmp_path / f"{name}.{ending}" for ending in ["pem", "key"]]
        return oncewire.Tls(*files, authorities=[tmp_path / "ca.pem"])

    with (
        oncewire.Node("shop", listen="127.0.0.1:0", tls=tls("shop")) as shop,
        oncewire.Node("office", tls=tls("office")) as office,
    ):
        office.connect(shop.addresses[0])
        assert office.next_event(LONG).kind == "LinkUp"
        eventually(lambda: [link["peer"] for link in shop.status()["links"]] == ["office"])


def test_the_command_and_prometheus_see_a_node(tmp_path):
    with oncewire.Node(tmp_path.name, metrics="127.0.0.1:0") as node:
        node.producer("orders").append("tea")
        status = subprocess.check_output([COMMAND, "status", "--node", node.name], text=True)
        assert "orders" in status
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{node.metrics_address}/metrics") as answer:
            assert b'producer="orders"' in answer.read()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda _: oncewire.Node("n", timeout=float("inf")), "timeout of infinity"),
        (lambda _: oncewire.Node("n", metrics="9400"), "write HOST:PORT"),
        (lambda node: node.producer("p").append_job("x", priority=300), "from -128 to 127"),
    ],
)
def test_a_setting_that_is_not_possible_is_refused_with_the_way_out(near, mistake, message):
    with pytest.raises(oncewire.UsageError, match=message):
        mistake(near)


def test_a_wait_for_an_empty_list_of_consumers_is_refused(near):
    producer = near.producer("p")
    with pytest.raises(oncewire.UsageError, match="empty"):
        producer.wait(producer.append("tea"), consumers=[])


def test_a_delivery_keeps_its_consumer_running(near):
    producer = near.producer("p")
    seq = producer.append("tea")
    consumer = near.consumer("c")
    while not (delivery := consumer.next(LONG)).ops:
        delivery.commit()
    del consumer
    gc.collect()
    delivery.commit()
    producer.wait(seq, timeout=LONG)
