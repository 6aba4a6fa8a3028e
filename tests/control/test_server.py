import asyncio
import json
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import msgpack
import numpy as np
import pytest
from toys import noisy, step_of, untrained
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect as open_socket

from cfg_policy import CfgPolicyError, Controller, RealTimeController
from cfg_policy.control.protocol import pack, unpack
from cfg_policy.control.server import PolicyServer
from cfg_policy.settings import ServerSettings

EPISODES = noisy(state=(3,), label=(), camera=(24, 32, 3))
POLICY = untrained(
    EPISODES, horizon=8, image_size=16, inputs=["state[:2]", "label", "camera"], action_kind="position"
)
HISTORY = {key: values[:2] for key, values in EPISODES[0].observations.items()}


def connect(url, **options):
    return open_socket(url, proxy=None, compression=None, **options)


@contextmanager
def serving(policy=POLICY, control=None, **settings):
    server = PolicyServer(
        policy, ServerSettings(port=0, **settings), "cpu", "eager", steps=2, **control or {}
    )
    loop = asyncio.new_event_loop()
    listening = loop.run_until_complete(server.listen())
    thread = threading.Thread(target=loop.run_until_complete, args=[listening.wait_closed()])
    thread.start()
    try:
        yield f"ws://127.0.0.1:{next(iter(listening.sockets)).getsockname()[1]}"
    finally:
        loop.call_soon_threadsafe(listening.close)
        thread.join()
        loop.close()


@pytest.fixture(scope="module")
def url():
    with serving(control={"guidance": 2, "lead": 1}, max_message_bytes=10**6) as url:
        yield url


def expected(seed, **options):
    return POLICY.plan({key: values[None] for key, values in HISTORY.items()}, 2, 2, seed, **options)[0]


def test_the_wire_format_is_openpis(url):
    def array(values):
        return {
            b"__ndarray__": True,
            b"data": values.tobytes(),
            b"dtype": values.dtype.str,
            b"shape": list(values.shape),
        }

    prefix = np.ones((2, 2), ">f8")
    request = {key: array(values) for key, values in (HISTORY | {"prefix": prefix}).items()}
    request |= {"seed": {b"__npgeneric__": True, b"data": 3, b"dtype": "<i8"}, "unused": "x"}
    with connect(url) as socket:
        assert msgpack.unpackb(socket.recv())["history"] == 2
        socket.send(msgpack.packb(request))
        reply = msgpack.unpackb(socket.recv())
    assert reply["actions"] == array(expected(3, prefix=prefix[None].astype(float))[1:])
    assert reply["server_timing"]["infer_ms"] > 0
    assert (
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http{url[2:]}/healthz").status
        == 200
    )


def test_our_controllers_plan_through_it_as_they_do_locally(url):
    local = Controller(POLICY, 2, 1, lead=1, steps=2, device="cpu", runtime="eager")
    with Controller(url, replan_every=1) as remote, RealTimeController(url) as real_time:
        for controller in (local, remote, real_time):
            controller.reset(seed=0)
        actions = [[c.act(step_of(EPISODES[0], t)) for c in (local, remote)] for t in range(6)]
        np.testing.assert_array_equal(*np.swapaxes(actions, 0, 1))
        np.testing.assert_array_equal(real_time.act(step_of(EPISODES[0])), actions[0][0])
    with pytest.raises(CfgPolicyError, match=r"server decides \['guidance'\]"):
        Controller(url, guidance=3)


BAD = [
    (b"\xc1", "not valid"),
    ("text", "binary"),
    (msgpack.packb([1]), "must be a map"),
    (msgpack.packb({"state": [[[]] * 4000] * 100}), "over 100000 items"),
    (
        msgpack.packb({"state": {b"__ndarray__": True, b"data": b"0" * 8, b"dtype": "|O", b"shape": [1]}}),
        "numbers or",
    ),
    (
        msgpack.packb({"state": {b"__ndarray__": True, b"data": b"", b"dtype": "<f4", b"shape": [10**9]}}),
        "not valid",
    ),
    (pack({"state": HISTORY["state"]}), "lacks"),
    (pack(step_of(EPISODES[0]) | {"label": 1}), "single step, but this policy needs the last 2"),
    (pack(HISTORY | {"state": HISTORY["state"] * np.nan}), "NaN"),
    (pack(HISTORY | {"seed": 1.5}), "whole number"),
    (pack(HISTORY | {"prefix": np.zeros((99, 2))}), "at most 8"),
]


@pytest.mark.parametrize(("message", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_an_error_is_a_text_frame_and_then_code_1011(url, message, cause):
    with connect(url) as socket, pytest.raises(ConnectionClosed) as closed:
        socket.recv()
        socket.send(message)
        assert cause in socket.recv()
        socket.recv()
    assert closed.value.rcvd.code == 1011


def test_an_unforeseen_error_tells_the_client_nothing(url, monkeypatch):
    monkeypatch.setattr(POLICY, "request", lambda *_: {}["/secret/path"])
    with connect(url) as socket:
        socket.recv()
        socket.send(pack(HISTORY))
        assert socket.recv() == "The server could not answer this request."


def test_sixteen_clients_get_their_own_answers_beside_bad_ones(url):
    def client(seed):
        with connect(url) as socket:
            socket.recv()
            socket.send(pack(HISTORY | {"seed": seed}))
            first = unpack(socket.recv())["plan"]
            if seed == 0:
                with pytest.raises(ConnectionClosed):
                    socket.send(b"0" * (10**6 + 1))
                    socket.recv()
            elif seed == 1:
                socket.send(pack(HISTORY))
                socket.socket.shutdown(2)
            else:
                for _ in range(3):
                    socket.send(pack(HISTORY | {"seed": seed}))
                    np.testing.assert_array_equal(unpack(socket.recv())["plan"], first)
            return first

    with ThreadPoolExecutor(16) as pool:
        np.testing.assert_array_equal(
            list(pool.map(client, range(16))), [expected(seed) for seed in range(16)]
        )


def test_who_is_let_in(url):
    with pytest.raises(InvalidStatus, match="403"):
        connect(url, origin="https://example.com")
    with pytest.raises(CfgPolicyError, match="CFG_POLICY_API_KEY"):
        PolicyServer(POLICY, ServerSettings(host="0.0.0.0"))
    with serving(api_key="open sesame", max_connections=1) as guarded:
        for key in (None, "open"):
            with pytest.raises(CfgPolicyError, match=r"401.*api_key"):
                Controller(guarded, api_key=key)
        with (first := Controller(guarded, api_key="open sesame")) and pytest.raises(
            CfgPolicyError, match="503"
        ):
            Controller(guarded, api_key="open sesame")
    with pytest.raises(CfgPolicyError, match="Lost the server"):
        first.act(step_of(EPISODES[0]))


def test_the_command_serves_single_frames_to_a_policy_without_history(tmp_path):
    untrained(history=1).save(tmp_path)
    arguments = [
        sys.executable,
        "-m",
        "cfg_policy",
        "serve",
        tmp_path,
        "--port=0",
        "--runtime=eager",
        "--guidance=3",
    ]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        try:
            with connect(server.stdout.readline().split()[2]) as socket:
                assert json.loads(unpack(socket.recv())["cfg_policy"])["control"]["guidance"] == 3
                socket.send(pack({"state": np.zeros(2)}))
                assert unpack(socket.recv())["actions"].shape == (4, 2)
        finally:
            server.terminate()


def test_an_env_map_is_applied_once():
    policy, seen = untrained(noisy(a=(2,), b=(2,))), {"a": [1, 2], "b": [-1, 0]}
    policy.env_map = {"a": "b", "b": "a"}
    with serving(policy) as url, Controller(url) as remote:
        local = Controller(policy, steps=2, device="cpu", runtime="eager")
        local.reset(seed=0)
        remote.reset(seed=0)
        np.testing.assert_array_equal(remote.act(seen), local.act(seen))
