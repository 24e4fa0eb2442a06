"""A process gets its memory back after training."""

import subprocess
import sys
from pathlib import Path

SCRIPT = """
import gc, sys, runs, tiny, torch

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20

runs.trained("SFT", tiny.save(tiny.model(), sys.argv[1] + "/small"), sys.argv[1] + "/first")
sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6}
folder = tiny.save(tiny.model(**sizes), sys.argv[1] + "/large")
gc.collect()
before = resident()
run = runs.trained("SFT", folder, sys.argv[1] + "/second")
during = resident()
del run
gc.collect()
after = resident()
large, small = torch.ones(1 << 27), torch.ones(1 << 16)
del large
print(during - before, after - before, resident() - after)
"""


def test_a_deleted_trainer_and_later_tensors_return_their_memory(tmp_path):
    command = [sys.executable, "-c", SCRIPT, str(tmp_path)]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, check=True)
    held, kept, kept_of_512_mib = map(int, done.stdout.splitlines()[-1].split())
    assert held > 250
    assert kept < held / 8
    assert kept_of_512_mib < 8
