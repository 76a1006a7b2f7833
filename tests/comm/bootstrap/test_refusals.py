"""Who may join, and what the others hear of a rank that cannot."""

import asyncio
import os
import select
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress

import pytest

import cudabind as cb
from cudabind.comm.bootstrap import rendezvous
from cudabind.comm.control import wire
from cudabind.comm.local import in_process
from cudabind.core.sharing import sockets
from support.crews import free_address
from support.running import GLANCE, PATIENCE, ROOT, all_succeed, in_threads, output_of, start_python


@pytest.fixture(autouse=True)
def _no_secret(monkeypatch):
    monkeypatch.delenv("CUDABIND_SECRET", raising=False)


@pytest.mark.parametrize("refusing", [0, 2])
def test_a_rank_that_cannot_join_tells_the_others_and_all_can_try_again(refusing):
    address, start = free_address(), time.monotonic()

    def join(rank):
        network = "carrier pigeon" if rank == refusing else None
        with pytest.raises((ValueError, cb.Aborted)) as caught:
            cb.Comm.connect(f"host:{rank}", address, rank, 3, network=network)
        cb.Comm.connect(f"host:{rank}", address, rank, 3, timeout=20).close()
        return [caught.value]

    errors = [error for [error] in all_succeed(join, range(3))]
    own = errors.pop(refusing)
    assert isinstance(own, ValueError)
    assert [repr(each) for each in errors] == [
        repr(cb.Aborted(f"rank {refusing} cannot join: ValueError: {own}"))
    ] * 2
    assert time.monotonic() - start < PATIENCE / 2


def test_a_refusal_is_told_although_another_rank_never_comes(monkeypatch):
    monkeypatch.setattr(rendezvous, "TELLING_SECONDS", GLANCE)
    address, devices = free_address(), ["host:0", "no device"]
    errors = in_threads(lambda rank: cb.Comm.connect(devices[rank], address, rank, 3), [0, 1])
    assert [type(each) for each in errors] == [cb.Aborted, ValueError]


def test_the_others_hear_when_rank_0_cannot_make_the_id():
    address = free_address()
    errors = in_threads(lambda rank: rendezvous.share_id(address, rank, 2, None, lambda: 1 / 0, 20), [0, 1])
    assert isinstance(errors[0], ZeroDivisionError)
    assert str(errors[1]) == "rank 0 cannot join: ZeroDivisionError: division by zero"


def test_a_host_id_from_another_machine_is_refused(monkeypatch):
    unique_id = cb.Comm.unique_id("host")
    monkeypatch.setattr(in_process, "machine", lambda: "elsewhere")
    with pytest.raises(ValueError, match="ranks on several machines need GPUs"):
        cb.Comm("host", unique_id, 1, 2)


AS_ANOTHER_USER = """if True:
    import os, sys
    import cudabind as cb
    from cudabind.comm.bootstrap import rendezvous
    from cudabind.core.sharing import sockets
    address, secret, checks = sys.argv[1:]
    if checks == "False":
        sockets.is_same_user = lambda connection: True
    try:  # once, so that all is imported
        rendezvous.share_id("127.0.0.1:1", 1, 2, "", bytes, 0.2)
    except cb.Timeout:
        os.setuid(65534)
    try:
        print(rendezvous.share_id(address, 1, 2, secret, bytes, 10 if checks == "True" else 1))
    except (ValueError, cb.Timeout) as error:
        print(error)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize(
    ("secret", "checks", "outcome"),
    [("", True, "is another user's"), ("", False, "did not finish"), ("known", True, "b'id'")],
)
def test_another_user_joins_only_with_a_secret(secret, checks, outcome):
    address = free_address()

    def second():
        with start_python("-c", AS_ANOTHER_USER, address, secret, checks) as process:
            assert outcome in output_of(process)
        return secret or rendezvous.share_id(address, 1, 2, "", bytes, PATIENCE)

    first, _ = all_succeed(
        lambda join: join(),
        [lambda: rendezvous.share_id(address, 0, 2, secret, lambda: b"id", PATIENCE), second],
    )
    assert first == b"id"


# Each node has a network namespace and a hosts file, in which its own name is as Debian has it.
TWO_NODES = """
    set -e
    unshare --net sleep 100 & holder=$!
    trap 'kill $holder' EXIT
    while [ "$(readlink /proc/$holder/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.01; done
    ip link add name one type veth peer name two netns $holder
    node() {
        printf '%s node-a\\n' $3 > "$FOLDER/$1"
        mount --bind "$FOLDER/$1" /etc/hosts
        ip link set lo up; ip address add $2/24 dev $1; ip link set $1 up
        RANK=$4 "$PYTHON" -c "$CODE" > "$FOLDER/out$4"
    }
    export -f node
    nsenter --net --target $holder unshare --mount bash -ec 'node two 10.77.0.2 10.77.0.1 1' & second=$!
    unshare --mount bash -ec 'node one 10.77.0.1 127.0.1.1 0'
    wait $second
"""
ON_A_NODE = """if True:
    import os
    import cudabind as cb
    from cudabind.comm.bootstrap import rendezvous
    rank = int(os.environ["RANK"])
    print(rendezvous.share_id("node-a:29400", rank, 2, "known", lambda: b"id", 30))
    try:
        cb.Comm.connect("host", "node-a:29401", rank, 2, secret="known", timeout=30)
    except cb.Aborted as error:
        print(error)
"""


def test_two_nodes_meet_although_rank_0s_name_is_loopback_at_home(tmp_path):
    own = ["unshare", "--map-root-user", "--net", "--mount"]
    trial = [*own, "ip", "link", "add", "type", "veth"]
    if not (shutil.which("ip") and shutil.which("unshare")) or subprocess.run(trial).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    variables = {"FOLDER": str(tmp_path), "PYTHON": sys.executable, "CODE": ON_A_NODE}
    subprocess.run(
        [*own, "bash", "-c", TWO_NODES], env=os.environ | variables, cwd=ROOT, timeout=PATIENCE, check=True
    )
    for rank in range(2):
        unique_id, refusal = (tmp_path / f"out{rank}").read_text().splitlines()
        assert unique_id == "b'id'"
        assert refusal.endswith("All ranks need GPUs, or else host devices on one machine.")


def test_a_rank_that_comes_just_as_rank_0_stops_is_hung_up_on():
    async def main(turns):
        serving = asyncio.create_task(wire.serve(sockets.listen(name := free_address()), b"", None))
        await asyncio.sleep(GLANCE)
        client.connect(f"\0{name}")
        for _ in range(turns):
            await asyncio.sleep(0)
        serving.cancel()
        await asyncio.wait([serving])
        while select.select([client], [], [], PATIENCE)[0]:  # with the loop held up, as when it has stopped
            with suppress(ConnectionResetError):
                if client.recv(100):
                    continue
            return True

    for turns in range(6):
        with socket.socket(socket.AF_UNIX) as client:
            assert asyncio.run(main(turns))
