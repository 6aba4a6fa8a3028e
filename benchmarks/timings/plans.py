"""From a NumPy observation to a NumPy action."""

from functools import partial

from measuring import (
    SAME_SIZE,
    SENSORS,
    Peer,
    made_up,
    matrix_rates,
    mean_time,
    ms,
    operations,
    reading,
    size,
    table,
)

from cfg_policy import Controller
from cfg_policy.evaluation.latency import median_times, planning, typical_observation


def floor(policy, batch):
    """Milliseconds to read the weights once per step, or to do a guided plan's products in float32."""
    work = operations(planning(policy, guidance=2, runtime="eager", device="cpu"))
    read = median_times({"read": reading(size(policy.network.backbone))})["read"] if batch == 1 else 0
    return max(read, 1e3 * batch * work / matrix_rates()[0])


def same_plan(arguments):
    peer, policy, rows = Peer(arguments.peer), made_up(**SAME_SIZE).policy, []
    for batch, bf16 in [(1, False), (1, True), (64, False), (64, True)]:
        ours = partial(mean_time, planning(policy, guidance=2, num_envs=batch, device="cpu"), 0.3)
        variants = [{"batch": batch, "bf16": bf16, "compiled": compiled} for compiled in (False, True)]
        variants += [variant | {"threads": 1} for variant in variants if batch == 1]
        own, other = peer.race(ours, "plan", variants)
        name = f"Batch {batch}, LeRobot in {'bf16' if bf16 else 'float32'}"
        rows.append((name, f"{ms(own)} ({ms(floor(policy, batch))})", ms(other), f"{other / own:.1f}x"))
    title = f"U-Net of {size(policy) / 1e6:.1f}M parameters"
    return table([title, "Ours, guided (floor)", "LeRobot, unguided", "Ratio"], rows)


def default_policy(_):
    policy = made_up().policy
    seen = typical_observation(policy)
    history = {key: value[None, None].repeat(2, axis=1) for key, value in seen.items()}
    calls = {
        "Guided plan": planning(policy, guidance=2, device="cpu"),
        "Unguided plan": planning(policy, guidance=1, device="cpu"),
        "Reading the weights once per step": reading(size(policy.network.backbone)),
        'Guided, with `runtime="eager"`': planning(policy, guidance=2, runtime="eager", device="cpu"),
        "Guided, by `Policy.plan`": partial(policy.plan, history, guidance=2),
        "idle": partial(Controller(policy, replan_every=16, device="cpu").act, seen),
    }
    times = median_times(calls, rounds=30)
    idle = ("A tick that does not plan", f"{1e3 * times.pop('idle'):.0f} µs", "")
    rows = [(name, ms(time), f"{times['Guided plan'] / time:.2f}") for name, time in times.items()]
    return table(["Default policy, state, batch 1", "Time", "Guided / this"], [*rows, idle])


def plans(_):
    cases = [(sensors, "gated") for sensors in SENSORS]
    cases += [("state", backbone) for backbone in ("mlp", "unet", "transformer")]
    rows = []
    for sensors, backbone in cases:
        policy, cells = made_up(sensors, backbone=backbone).policy, []
        for batch in (1, 64, 1024):
            plan = planning(policy, guidance=2, num_envs=batch, device="cpu")
            plan()  # ONNX Runtime lays out its memory in the second call
            time = median_times({"plan": plan}, rounds=3 if batch > 64 else 8)["plan"]
            cells.append(f"{ms(time)} ({ms(floor(policy, batch))})")
        rows.append((f"`{backbone}`, {sensors}", f"{size(policy) / 1e6:.1f}M", *cells))
    return table(["Guided plan (floor)", "Parameters", "Batch 1", "Batch 64", "Batch 1,024"], rows)
