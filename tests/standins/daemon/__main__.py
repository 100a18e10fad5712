"""The daemon of a stand-in network file system.

Usage: `python daemon BACKING MOUNT SCRATCH KIND LEVERS`.

It serves a real FUSE mount over the directory BACKING, with 3FS's cache times and whole-second
times, and it serves 3FS's I/O rings. Two daemons over one BACKING are two hosts. It runs on one
thread, and a slow call is one whose reply waits in a timer, so any number of them overlap.

Tests steer it through stdin, with a line of JSON that sets some of its `Levers`. It answers each
line with its state, and ends when stdin does.
"""

import dataclasses
import json
import sched
import selectors
import sys

from files import Files
from fuse import Mount
from rings import Rings


@dataclasses.dataclass
class Levers:
    # Seconds that each call to the cluster's metadata takes.
    latency: float = 0.0
    # The cluster hangs: no such call is answered.
    hung: bool = False
    # As on NFS, a file that another host has removed gives ESTALE. On 3FS it stays readable.
    stale: bool = False
    # Whether `flock` works. It never reaches beyond this mount.
    locks: bool = True
    # Memory of at least this size cannot be registered with the NIC. Only its I/O shows that.
    unregistrable: int | None = None
    # With a seed, ring requests meet early EAGAIN, delays, short counts and errors.
    seed: str | None = None
    # Ring requests that have these fields are kept back, or fail with `errno`.
    hold: dict | None = None
    fail: dict | None = None
    errno: int = 0


def main(backing, point, scratch, kind, levers):
    levers = Levers(**json.loads(levers))
    # By default the scheduler sleeps after each event, for as long as a reply takes to make.
    timers = sched.scheduler(delayfunc=lambda seconds: None)
    selector = selectors.DefaultSelector()
    rings = Rings(scratch, levers, timers, selector)
    files = rings.files = Files(backing, scratch, levers, timers, rings)
    mount = Mount(point, kind, files, levers, timers)

    def command():
        if not (line := sys.stdin.readline()):
            sys.exit()
        vars(levers).update(json.loads(line))
        mount.resume()
        rings.resume()
        state = {"calls": mount.calls, "most_at_once": mount.most_at_once, **rings.state()}
        state["open_files"] = len(files.handles)
        print(json.dumps(state), flush=True)

    selector.register(sys.stdin, selectors.EVENT_READ, command)
    selector.register(mount.fd, selectors.EVENT_READ, mount.serve)
    try:
        while True:
            for key, _ in selector.select(timers.run(blocking=False)):
                key.data()
    finally:
        mount.unmount()


main(*sys.argv[1:])
