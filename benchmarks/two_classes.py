"""Trains on two Gaussian classes, prints what each kind of guidance gives, and draws it.

python benchmarks/two_classes.py docs/pictures/two-classes.png
"""

import sys
import tempfile

import numpy as np
from matplotlib.figure import Figure

from cfg_policy import Episode, train

rng = np.random.default_rng(0)
episodes = [
    Episode({}, rng.normal((centre, 0), 0.5, (20_000, 2)), labels={"class": label})
    for label, centre in enumerate((-1, 1))
]
with tempfile.TemporaryDirectory() as out:
    shape = {"horizon": 1, "width": 64, "depth": 2, "classifier": "class"}
    policy = train(demos=episodes, out=out, steps=3000, policy=shape, wandb={"mode": "disabled"}).policy

figure = Figure(figsize=(9, 4.4), layout="constrained")
rows = figure.subplots(2, 3, sharex=True, sharey=True)
for row, method in zip(rows, ("guidance", "classifier_guidance"), strict=True):
    for axes, scale in zip(row, (0, 1, 3), strict=True):
        x, y = policy.plan({"class": np.zeros(4000, int)}, steps=100, seed=0, **{method: scale})[:, 0].T
        print(f"{method} {scale}: mean x {x.mean():.2f}, std x {x.std():.2f}, std y {y.std():.2f}")
        for episode in episodes:
            axes.plot(*episode.actions[:2000].T, ".", markersize=2, color="#cccccc")
        axes.plot(x[:2000], y[:2000], ".", markersize=2, color="#0072b2", alpha=0.5)
        axes.set(title=f"{method} = {scale}", aspect="equal", xlim=(-3, 3), ylim=(-2, 2))
figure.savefig(sys.argv[1], dpi=90)
