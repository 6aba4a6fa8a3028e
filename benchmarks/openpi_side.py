"""openpi-client's side of `robot.py server`, which starts this file in that package's environment."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.exceptions import ConnectionClosed

url = sys.argv[1]
client = WebsocketClientPolicy(url)
about = client.get_server_metadata()
broker = ActionChunkBroker(client, about["replan_every"])


def request(history, seed):
    return {"state": np.array(history), "seed": seed}


def added_time(history):
    start = time.perf_counter()
    planning = client.infer(request(history, 0))["server_timing"]["infer_ms"]
    return 1e3 * (time.perf_counter() - start) - planning


def crowd(history):
    """Each client has its own seed. The first two also misbehave, again and again."""
    expected = [client.infer(request(history, seed))["actions"] for seed in range(16)]

    def one(seed):
        own = WebsocketClientPolicy(url)
        for turn in range(200):
            assert np.array_equal(own.infer(request(history, seed))["actions"], expected[seed])
            if seed < 2 and turn % 20 == 0:
                with suppress(ConnectionClosed):
                    own._ws.send(b"\xc1" * (about["max_message_bytes"] + 1 if turn % 40 and seed == 0 else 9))
                    own._ws.socket.shutdown(2) if seed else own._ws.recv()
                own = WebsocketClientPolicy(url)
        own._ws.close()
        return 200

    with ThreadPoolExecutor(16) as pool:
        return sum(pool.map(one, range(16)))


orders = {
    "reset": broker.reset,
    "act": lambda history, seed: broker.infer(request(history, seed))["actions"].tolist(),
    "time": lambda history: np.median([added_time(history) for _ in range(1000)]),
    "crowd": crowd,
}
for line in sys.stdin:
    name, *arguments = json.loads(line)
    print(json.dumps(orders[name](*arguments)), flush=True)
client._ws.close()
