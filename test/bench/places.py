"""Running commands, here or in a namespace, and waiting for their effects."""
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from time import monotonic as now

libc, began = ctypes.CDLL(None, use_errno=True), now()


def say(text):
    print(f"[{now() - began:4.0f} s] {text}", file=sys.stderr, flush=True)


def eventually(probe, what, seconds=60, every=0.3):
    """Return probe's first true result; fail, naming `what`, when time runs out."""
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        assert time.monotonic() < deadline, f"not within {seconds} s: {what}"
        time.sleep(every)
    return result


class Place:
    """Somewhere commands run: a host, or a namespace on one."""

    def __init__(self, prefix):
        self.prefix = prefix

    def run(self, command, seconds=60):
        return subprocess.run([*self.prefix, "timeout", str(seconds), "sh", "-c", command],
                              capture_output=True, text=True, stdin=subprocess.DEVNULL)

    def sh(self, command, seconds=60):
        done = self.run(command, seconds)
        assert done.returncode == 0, f"{command}: exit {done.returncode}: {done.stdout}{done.stderr}"
        return done.stdout

    def start(self, command):
        """Run in the background; end it with `stop`."""
        return subprocess.Popen([*self.prefix, "sh", "-c", command], start_new_session=True, text=True,
                                stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    def netns(self, name):
        return Place([*self.prefix, "ip", "netns", "exec", name])


here = Place([])


def stop(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGTERM)
    process.wait()


@contextlib.contextmanager
def inside(netns):
    with open("/proc/thread-self/ns/net") as home, open(netns) as there:
        if libc.setns(there.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"setns {netns}")
        try:
            yield
        finally:
            libc.setns(home.fileno(), 0)


def holds(netns, addresses):
    """Starts no process, so costs little."""
    with contextlib.suppress(OSError), inside(netns), open("/proc/thread-self/net/fib_trie") as trie:
        table = " ".join(trie.read().split())
        return all(f"-- {address} /32 host LOCAL" in table for address in addresses)
    return False
