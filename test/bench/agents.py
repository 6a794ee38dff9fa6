"""Starting and removing a set of agents on the lab's host, and knowing when it has finished its work."""
import contextlib
import os
from pathlib import Path

from cloud import LAB, LAB_DIR, host
from meter import ENTER, agents_cpu, kill_members
from places import eventually, here

PATIENCE = 1800  # seconds that a start may take
DNSMASQ = "neutron.agent.linux.dhcp.Dnsmasq"
# What the lab starts, and its dhcp_driver.
SETS = {"stock": ("stock", DNSMASQ), "native": ("netagent", "native"), "dnsmasq": ("netagent", DNSMASQ)}
OTHERS = {"neutron-server": ["neutron-server"], "L2 agent": ["host1-l2"],
          "OVS": ["host1-vswitchd", "host1-ovsdb"], "broker and database": ["rabbitmq", "mariadb"]}


def cpu():
    """CPU seconds so far. Each of the lab's daemons leads a session, which holds its workers."""
    owner = {int((LAB_DIR / "pid" / name).read_text()): label for label, names in OTHERS.items() for name in names}
    spent = {"agents": agents_cpu(), **dict.fromkeys(OTHERS, 0)}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError, KeyError):
            fields = path.read_text().rpartition(")")[2].split()
            spent[owner[int(fields[3])]] += sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    return spent


def settle(seconds=6):
    """Wait for quiet, also of whatever agents wait on. The stock L3 agent sleeps up to 5 s before it syncs."""
    history, limits = [], {"agents": 0.03, "neutron-server": 0.1, "L2 agent": 0.1}  # shares of a core

    def quiet():
        history.append(cpu())
        return len(history) > seconds and all(
            history[-1][who] - history[-1 - seconds][who] < share * seconds for who, share in limits.items())
    eventually(quiet, "the agents go quiet", PATIENCE, every=1)
    return history[-1]


def await_wiring():
    """The L2 agent waits 0.5 s for the server on each new port, so it can look quiet with minutes of work left."""
    eventually(lambda: not host.sh("ovs-vsctl --bare --columns=name find Port tag=4095").strip(),
               "the L2 agent wires all ports", PATIENCE, every=1)


def start(kind):
    """The stock agents run as root, so that sudo is not held against them."""
    program, driver = SETS[kind]
    (LAB_DIR / "host1/extra.ini").write_text(f"[DEFAULT]\ndhcp_driver = {driver}\n")
    here.sh(f"{ENTER} LAB_STOCK_USER=root exec {LAB} agents host1 {program}")


def wipe():
    """Leave the host as a reboot would."""
    host.agents("stop")
    kill_members()
    ports = [p for p in host.sh("ovs-vsctl list-ports br-int").split() if not p.startswith(("vm", "int-", "patch-"))]
    host.sh("ovs-vsctl" + "".join(f" -- del-port {p}" for p in ports) + " -- show", PATIENCE)
    host.sh("for n in $(ls /run/netns | grep -v ^vm); do ip netns del $n; done", PATIENCE)
    host.sh(f"find {LAB_DIR}/host1/state -mindepth 1 -maxdepth 1 ! -name lock -exec rm -r {{}} +")
    host.sh("rm -rf /run/netagent /run/netagent-firewall")
