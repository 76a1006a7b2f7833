"""The rendezvous of `Comm.connect`, on loopback. Host devices serve, since it is the same for GPUs."""

import asyncio
import pickle
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

import cudabind as cb
from cudabind.comm.bootstrap import rendezvous
from cudabind.comm.control import wire
from cudabind.comm.ranks import describe_ranks, name_ranks
from support.collectives import check
from support.crews import free_address
from support.running import GLANCE, PATIENCE, all_succeed, in_threads


@pytest.fixture(autouse=True)
def _no_secret(monkeypatch):
    monkeypatch.delenv("CUDABIND_SECRET", raising=False)


@pytest.fixture
def over_tcp(monkeypatch):
    monkeypatch.setenv("CUDABIND_SECRET", "known")


@pytest.fixture
def address():
    return free_address()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def join(address, rank, size=2, timeout=20, **options):
    with cb.Comm.connect(f"host:{rank}", address, rank, size, timeout=timeout, **options) as comm:
        check(comm, comm.device.stream(), "all_reduce")
        return comm.rank


def port_of(address):
    return int(address.rpartition(":")[2])


def has_ipv6():
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True


def call_in(address):
    """A raw connection, as soon as rank 0 listens."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return socket.create_connection(("127.0.0.1", port_of(address)), PATIENCE)
        except ConnectionRefusedError:
            assert time.monotonic() < deadline


def ask(address, *questions, then=lambda: None):
    """Speak the protocol, and stay connected for `then`."""
    call_in(address).close()
    questions = [[*each, ["", ""], None] if isinstance(each, list) else each for each in questions]

    async def converse():
        link = await wire.dial(("127.0.0.1", port_of(address)), b"known")
        try:
            answers = [await link.ask(question) for question in questions]
            then()
            return answers
        finally:
            link.close()

    return asyncio.run(converse())


@pytest.mark.parametrize("secret", ["", "known"])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", " 127.0.0.1", "[::1]"])
def test_ranks_connect_again_and_again_at_one_address(host, address, secret, monkeypatch):
    monkeypatch.setenv("CUDABIND_SECRET", secret)
    if host == "[::1]" and not has_ipv6():
        pytest.skip("this machine has no IPv6")
    address = f"{host}:{port_of(address)}"
    assert all_succeed(lambda rank: [join(address, rank, 3) for _ in range(3)], [2, 1, 0]) == [
        [2] * 3,
        [1] * 3,
        [0] * 3,
    ]


def test_many_ranks_get_the_one_id(address):
    ids = all_succeed(lambda rank: rendezvous.share_id(address, rank, 64, "s", lambda: b"id", 30), range(64))
    assert ids == [b"id"] * 64


@pytest.mark.usefixtures("over_tcp")
def test_rank_0_listens_only_at_its_address_and_only_until_it_is_done(address, pool):
    first = pool.submit(join, address, 0)
    call_in(address).close()
    socket.create_server(("127.0.0.2", port_of(address))).close()  # which a wildcard would prevent
    assert [join(address, 1), first.result()] == [1, 0]
    socket.create_server(("127.0.0.1", port_of(address))).close()
    assert not [thread for thread in threading.enumerate() if "rendezvous" in thread.name]


def test_a_timeout_names_the_ranks_that_did_not_arrive(address):
    for error in in_threads(lambda rank: join(address, rank, 7, timeout=0.5), [0, 2]):
        assert isinstance(error, cb.Timeout)
        assert "ranks 1, 3-6 did not arrive" in str(error)
    with pytest.raises(cb.Timeout, match="rank 0 did not arrive"):
        join(address, 1, timeout=GLANCE)


@pytest.mark.usefixtures("over_tcp")
def test_a_rank_that_gave_up_is_named_only_when_all_have_come(address, pool):
    first = pool.submit(join, address, 0, 4, timeout=2)
    assert ask(address, [1, 4]) == [{"missing": "ranks 2, 3"}]
    with pytest.raises(cb.Timeout, match=": rank 3 did not arrive"):
        join(address, 2, 4, timeout=0.5)
    assert ": rank 3 did not arrive" in str(first.exception(PATIENCE))

    first = pool.submit(join, address, 0, 3, timeout=2)
    with pytest.raises(cb.Timeout, match=": rank 2 did not arrive"):
        join(address, 1, 3, timeout=0.5)
    with pytest.raises(cb.Timeout, match=": rank 1 did not arrive"):
        join(address, 2, 3, timeout=0.5)
    first.exception(PATIENCE)


@pytest.mark.usefixtures("over_tcp")
def test_a_duplicate_rank_and_another_size_are_refused_and_the_rest_go_on(address, pool):
    first = pool.submit(join, address, 0, 3)

    def intrude():
        for rank, size, error, cause in [
            (1, 3, ValueError, "rank 1 has joined already"),
            (2, 4, ValueError, "rank 2 gave size 4, and rank 0 gave 3"),
            (0, 3, cb.Unavailable, "already in use.*a second rank 0"),
        ]:
            with pytest.raises(error, match=cause):
                join(address, rank, size)

    assert ask(address, [1, 3], then=intrude) == [{"missing": "rank 2"}]
    # That rank 1 has hung up, so its place is free.
    assert all_succeed(lambda rank: join(address, rank, 3), [1, 2]) == [1, 2]
    assert first.result() == 0


def test_rank_0s_timeout_tells_of_a_refusal(address):
    errors = in_threads(lambda rank: join(address, rank, 2 + rank, timeout=0.5), [0, 1])
    assert "rank 1 did not arrive at 127.0.0.1. A rank was refused: size mismatch" in str(errors[0])


def test_the_secret_must_match_and_may_come_from_the_environment(address, pool, monkeypatch):
    first = pool.submit(join, address, 0, secret="sésame")
    for wrong in (None, "sesame", b"\1"):
        with pytest.raises(ValueError, match="has another secret"):
            join(address, 1, secret=wrong)
    monkeypatch.setenv("CUDABIND_SECRET", "sésame")
    assert [join(address, 1), first.result()] == [1, 0]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("host", ["192.0.2.1", "0.0.0.0", "[2001:db8::1]"])
def test_an_address_off_loopback_needs_a_secret_before_any_socket_is_opened(host, rank, monkeypatch):
    monkeypatch.delattr(wire, "dial")
    monkeypatch.delattr(socket, "create_server")
    with pytest.raises(ValueError, match="not a loopback address.*CUDABIND_SECRET"):
        join(f"{host}:29400", rank, secret="")


@pytest.mark.usefixtures("over_tcp")
def test_rank_0_survives_stray_and_silent_clients(address, pool):
    first = pool.submit(join, address, 0)
    hello = wire.GREETING + bytes(16)
    pickled = pickle.dumps([1, 2])
    rude = [
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
        hello + struct.pack("!I32s", 2**32 - 1, b""),
        hello + struct.pack("!I32s", len(pickled), b"") + pickled,
    ]
    with ExitStack() as stack:
        for silence in (b"", hello[:5], hello, hello + struct.pack("!I32s", 100, b"")):
            stack.enter_context(call_in(address)).sendall(silence)
        for words in rude:
            (client := stack.enter_context(call_in(address))).sendall(words)
            assert len(client.makefile("rb").read()) < 100  # hung up on
        for nonsense in ("words", [1], {"rank": 1}, [[], 2], [1, 2, 3]):
            with pytest.raises(EOFError):
                ask(address, nonsense)
        for rank in (0, -1, 2, 1.0, True, "1"):
            assert "is outside" in ask(address, [rank, 2])[0]["refused"]
        assert [join(address, 1), first.result()] == [1, 0]


@pytest.mark.usefixtures("over_tcp")
def test_a_silent_client_is_hung_up_on(address, pool, monkeypatch):
    monkeypatch.setattr(wire, "AUTHENTICATION_SECONDS", 0.2)
    first = pool.submit(join, address, 0)
    with call_in(address) as client:
        assert client.makefile("rb").read().startswith(wire.GREETING)
    assert [join(address, 1), first.result()] == [1, 0]


@pytest.mark.usefixtures("over_tcp")
def test_a_recorded_conversation_cannot_be_replayed(address, pool, monkeypatch):
    first, said, write = pool.submit(join, address, 0, 3), [], asyncio.StreamWriter.write
    here = threading.current_thread()

    def record(writer, data):
        said.extend([data] * (threading.current_thread() is here))
        write(writer, data)

    monkeypatch.setattr(asyncio.StreamWriter, "write", record)
    assert ask(address, [1, 3]) == [{"missing": "rank 2"}]
    with call_in(address) as client:
        client.sendall(b"".join(said))
        assert b"missing" not in client.makefile("rb").read()
    all_succeed(lambda rank: join(address, rank, 3), [1, 2])
    first.result()


@pytest.mark.usefixtures("over_tcp")
def test_another_program_at_the_address_is_named(pool):
    with socket.create_server(("127.0.0.1", 0)) as server:
        guest = pool.submit(join, f"127.0.0.1:{server.getsockname()[1]}", 1)
        with server.accept()[0] as client:
            client.sendall(b"SSH-2.0-of-our-own-making\r\n")
            assert "is not a cudabind rank" in str(guest.exception(PATIENCE))


@pytest.mark.parametrize(
    "address",
    ["localhost", ":80", "localhost:", "localhost:0", "localhost:65536", "a:²", "tcp://localhost:80"],
)
def test_a_bad_address_is_refused(address):
    with pytest.raises(ValueError, match='must be "host:port"'):
        join(address, 0)


def test_long_lists_of_ranks_stay_short():
    assert name_ranks([9, 0, 1, 4, 5, 6]) == "ranks 0, 1, 4-6, 9"
    assert name_ranks(range(0, 10**5, 2)).endswith("20, 22 and more, 50000 in all")
    assert describe_ranks({0: "a", 1: "b", 2: "a"}) == "Rank 1: b. Ranks 0, 2: a."
    assert len(describe_ranks({rank: str(rank) for rank in range(1000)})) < 200
