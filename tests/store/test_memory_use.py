import json
import subprocess
import sys

_PROGRAM = """
import json, sys, psutil, torch, xferkit
folder, store = sys.argv[1:]
connector = xferkit.Connector(
    storage=["memory", "file"],
    memory={"directory": folder, "capacity": "32MiB"},
    file={"path": store, "capacity": "32MiB"},
    pool_size="16MiB",
)
blocks = xferkit.PagedCache(list(torch.ones(4, 64, 4096))).blocks(range(64)).split(1)

def peak(pid):
    lines = open(f"/proc/{pid}/status").read().splitlines()
    return next(int(line.split()[1]) >> 10 for line in lines if line.startswith("VmHWM"))

def work(name, requests):
    # Each request is 4 MiB, and all are in flight at once.
    every = [{f"{name} {n} {i}": one for i, one in enumerate(blocks)} for n in range(requests)]
    saved = [save.result() for save in [connector.save(values) for values in every]]
    hits = [len(load.result()) for load in [connector.load(values, values) for values in every]]
    assert all(all(one.values()) for one in saved) and sum(hits)
    return sum(peak(one.pid) for one in (psutil.Process(), *psutil.Process().children()))

idle = sum(peak(one.pid) for one in (psutil.Process(), *psutil.Process().children()))
print(json.dumps([idle, work("light", 8), work("heavy", 80)]))
"""


def test_ten_times_the_load_takes_no_more_memory_than_the_tiers_and_the_pool(shm_path):
    command = [sys.executable, "-c", _PROGRAM, shm_path, f"{shm_path}/store"]
    idle, light, heavy = json.loads(subprocess.check_output(command, timeout=280))
    # In MiB. The hub and the pool count twice, since the helper maps them too.
    assert heavy - idle < 2 * (32 + 16) + 32
    assert heavy - light < 16 + 16
