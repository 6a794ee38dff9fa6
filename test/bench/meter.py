"""CPU and memory of what is measured. It runs in a cgroup, which counts every descendant, however short-lived."""
import contextlib
import os
import signal
import uuid
from pathlib import Path

from places import eventually, here

CGROUP = Path("/run/bench-cgroup", f"netagent-bench-{uuid.uuid4()}")
ENTER = f"echo $$ >{CGROUP}/cgroup.procs &&"  # goes before a shell command


@contextlib.contextmanager
def cgroup():
    # Mounted from a new cgroup namespace, the tree starts at our own cgroup and the machine's mount options stay.
    here.sh(f"mkdir -p {CGROUP.parent} && unshare --cgroup mount -t cgroup2 none {CGROUP.parent}")
    CGROUP.mkdir(exist_ok=True)
    try:
        yield
    finally:
        kill_members()
        here.sh(f"rmdir {CGROUP} && umount {CGROUP.parent}")


def members():
    return [pid for pid in map(int, (CGROUP / "cgroup.procs").read_text().split()) if pid > 0]


def kill_members():
    def none_left():
        for pid in members():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return "populated 0" in (CGROUP / "cgroup.events").read_text()
    eventually(none_left, "the agents' processes end")


def agents_cpu():
    return int((CGROUP / "cpu.stat").read_text().split()[1]) / 1e6


def footprint(label):
    sizes = []
    for pid in members():
        with contextlib.suppress(OSError, IndexError):
            sizes.append(int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("\nPss:")[1].split()[0]))
    assert sizes, "the agents are not running"
    return {f"{label}: PSS, MiB": sum(sizes) / 1024, f"{label}: processes": len(sizes)}
