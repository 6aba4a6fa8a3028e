"""Times all that users call, beside LeRobot and the machine's limits, and writes docs/speed.md's tables.

python benchmarks/speed.py --peer LEROBOT_PYTHON --set LEROBOT_V3_SET --run PUSHT_RUN [--only SECTION ...]
"""

import argparse
import logging
import os
import re
from pathlib import Path

from timings.commands import rollouts, scaling, start_up
from timings.plans import default_policy, plans, same_plan
from timings.training import loading, same_training, training

SECTIONS = [same_plan, same_training, loading, default_policy, plans, training, rollouts, start_up, scaling]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="The Python of an environment with lerobot[dataset,diffusion].")
    parser.add_argument("--set", help="A LeRobot v3.0 set with a 4:3 camera.")
    parser.add_argument("--run", help="A run of the pusht recipe.")
    parser.add_argument("--only", nargs="+", choices=[section.__name__ for section in SECTIONS])
    arguments, page = parser.parse_args(), Path(__file__).parents[1] / "docs/speed.md"
    os.environ["WANDB_MODE"] = "offline"
    for name in ("cfg_policy", "lightning.pytorch"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for section in SECTIONS:
        if section.__name__ in (arguments.only or [section.__name__]):
            print(found := section(arguments), end="\n\n", flush=True)
            mark = f"<!-- {section.__name__} -->\n"
            page.write_text(re.sub(rf"{mark}(\|.*\n)*", f"{mark}{found}\n", page.read_text()))
