import platform
import subprocess
import sys

import pytest

STEPS = """
import resource, numpy as np
from cfg_policy.training.memory import keep_freed_memory

for keep in (True, False):
    keep_freed_memory(keep)
    for step in range(3):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        [np.ones(2**17) for _ in range(200)]
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told")
def test_memory_is_reused_while_it_is_kept_and_handed_back_afterwards():
    kept, handed_back = map(int, subprocess.check_output([sys.executable, "-c", STEPS]).split())
    assert 10 * kept < handed_back
