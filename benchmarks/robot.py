"""Measures control under latency, the real-time loop and the server.

python benchmarks/robot.py continuity PUSHT_RUN
python benchmarks/robot.py loop CAMERA_RUN
python benchmarks/robot.py server PUSHT_RUN --client PYTHON_WITH_OPENPI_CLIENT
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from measuring import table

from cfg_policy import Controller, Policy, RealTimeController
from cfg_policy.evaluation.fleet import open_fleet
from cfg_policy.evaluation.latency import typical_observation
from cfg_policy.evaluation.rollouts import roll_out
from cfg_policy.evaluation.significance import difference_of
from cfg_policy.policy.policy import noise_generator


def continuity(arguments):
    policy, rows, baseline = Policy.load(arguments.run), [], None
    cases = {
        "Synchronous default": {},
        "`replan_every=1`": {"replan_every": 1},
        "The same, naive": {"replan_every": 1, "continuity": False},
        "Delay of 3 ticks": {"delay": 3},
        "The same, naive ": {"delay": 3, "continuity": False},
    }
    with open_fleet("gym_pusht/PushT-v0", {}, 50, filmed=False) as fleet:
        for name, options in cases.items():
            episodes = roll_out(policy, fleet, range(500), None, keep=[""], **options).per_episode
            outcomes = np.array([[[e.success for e in episodes]], [[e.max_reward for e in episodes]]], float)
            baseline = outcomes if baseline is None else baseline
            success, score = (
                difference_of(new, old, paired=True) for new, old in zip(outcomes, baseline, strict=True)
            )
            # The first action that a plan decides comes after those that were committed, or that expired.
            timing = Controller(policy, runtime="eager", **options)
            every, kept = (
                timing.replan_every,
                max(timing.delay, timing._timeline.commit * timing.control.continuity),
            )
            jumps = [
                np.linalg.norm(np.diff([action for _, action, _ in e.steps], axis=0), axis=1)
                for e in episodes
            ]
            ticks, jumps = np.concatenate([np.arange(1, len(j) + 1) for j in jumps]), np.concatenate(jumps)
            seam = (ticks >= every + kept) & ((ticks - kept) % every == 0)
            rows.append(
                (
                    name,
                    f"{outcomes[0].mean():.1%} "
                    f"({100 * success.mean:+.1f} ± {100 * (success.high - success.mean):.1f})",
                    f"{outcomes[1].mean():.3f} ({score.mean:+.3f} ± {score.high - score.mean:.3f})",
                    f"{jumps[seam].mean():.1f}",
                    f"{jumps[~seam].mean():.1f}" if every > 1 else "",
                )
            )
    print(
        table(
            [
                "Control",
                "Success (paired change)",
                "Score (paired change)",
                "Jump between plans",
                "Within a plan",
            ],
            rows,
        )
    )


def loop(arguments):
    # The rate is ten times the data's, as a test of load.
    with RealTimeController(
        arguments.run, action_kind="position", check_rate=False, device="cpu"
    ) as controller:
        seen, times = typical_observation(controller.policy), []
        controller.act(seen)
        start = time.perf_counter()
        for tick in range(1, 6001):
            time.sleep(max(0, start + tick / 100 - time.perf_counter()))
            before = time.perf_counter()
            controller.act(seen)
            times.append(1e3 * (time.perf_counter() - before))
    median, high, worst = np.percentile(times, [50, 99, 100])
    print(f"act: median {median:.2f} ms, 99th percentile {high:.2f} ms, worst {worst:.2f} ms")
    print(controller.statistics)


def server(arguments):
    import gym_pusht  # noqa: F401
    import gymnasium as gym

    serve = [sys.executable, "-m", "cfg_policy", "serve", arguments.run, "--port=0"]
    with psutil.Popen(serve, stdout=subprocess.PIPE, text=True) as serving:
        try:
            url = next(line for line in serving.stdout if line.startswith("Serving")).split()[2]
            script = [arguments.client, Path(__file__).with_name("openpi_side.py"), url]
            with subprocess.Popen(script, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:

                def ask(*order):
                    print(json.dumps(order), file=client.stdin, flush=True)
                    return json.loads(client.stdout.readline())

                env, local, worst, wins = (
                    gym.make("gym_pusht/PushT-v0"),
                    Controller(arguments.run, commit=0),
                    0,
                    0,
                )
                for seed in range(20):
                    seen, _ = env.reset(seed=seed)
                    history, tick, done = [seen.tolist()] * 2, 0, False
                    ask("reset")
                    while not done:
                        history = [history[1], seen.tolist()]
                        if tick % local.replan_every == 0:  # a request's seed gives one plan its noise
                            local._generators[0] = noise_generator(1000 * seed + tick)
                        if tick == 0:
                            local.reset()
                        action = np.float32(ask("act", history, 1000 * seed + tick))
                        worst = max(worst, np.abs(action - local.act(seen)).max())
                        seen, _, won, cut, _ = env.step(action)
                        tick, done, wins = tick + 1, won or cut, wins + won
                print(f"20 episodes, {wins} successes; largest difference from local control: {worst}")
                print(f"The round trip adds {ask('time', history):.2f} ms (median)")
                for _ in range(6):
                    answers = ask("crowd", history)
                    print(
                        f"{answers} right answers to 16 clients; "
                        f"the server has {serving.memory_info().rss / 1e6:.0f} MB"
                    )
                client.stdin.close()
        finally:
            serving.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["continuity", "loop", "server"])
    parser.add_argument("run")
    parser.add_argument("--client")
    arguments = parser.parse_args()
    {"continuity": continuity, "loop": loop, "server": server}[arguments.what](arguments)
