"""netagent in standalone mode, in the box of `lab exec`, with a topology that the caller changes."""
import contextlib
import ipaddress
import json
import signal
import socket
import struct
import tempfile
from pathlib import Path

from meter import ENTER, agents_cpu, kill_members
from places import eventually, here, holds, stop
from probes import dhcp_probe

PATIENCE = 600  # seconds
BOX = "/proc/self/ns/net"
# Every router's announcements reach all others on its external network, which is work that grows with the square.
TENANTS_PER_EXTERNAL_NETWORK = 50


def require_box():
    """Namespaces and links are deleted wholesale here."""
    if Path("/proc/1/comm").read_text() != "tini\n" or socket.if_nameindex() != [(1, "lo")] or any(Path("/run/netns").glob("*")):
        raise SystemExit("this runs only in an empty, sealed box: make bench-growth")


def identifier(n):
    return f"{n:08x}-0000-4000-8000-000000000000"


def bridge(tenant):
    return "brq" + identifier(tenant)[:11]


def guest(tenant, n):
    """The MAC and address of a tenant's nth port."""
    return (b"\xfa\x16" + struct.pack("!HH", tenant, n)).hex(":"), str(ipaddress.ip_address("10.0.1.0") + n)


def offer_probe(tenant, port):
    return dhcp_probe(BOX, bridge(tenant), *guest(tenant, port))


class Cloud:
    """Tenants, counted from 1, each with a network that has DHCP, a router with a gateway, and floating IPs."""

    def __init__(self, folder, tenants, ports, floating):
        self.folder, self.process, self.addresses = Path(folder), None, {}
        self.topology = {kind: [] for kind in ("networks", "subnets", "ports", "routers", "floatingips")}
        for tenant in range(1, tenants + 1):
            self.add_tenant(tenant)
            for n in range(ports):
                self.add_port(tenant, n)
            for n in range(floating):
                self.add_floating_ip(tenant, n)
        self.save()

    def add(self, kind, **fields):
        self.topology[kind].append(fields)

    @staticmethod
    def external(tenant):
        return f"external{(tenant - 1) // TENANTS_PER_EXTERNAL_NETWORK}"

    def add_tenant(self, tenant):
        name, external = f"t{tenant}", self.external(tenant)
        if (tenant - 1) % TENANTS_PER_EXTERNAL_NETWORK == 0:
            self.add("networks", name=external, **{"router:external": True})
            self.add("subnets", name=external, network=external, cidr="198.18.0.0/15", enable_dhcp=False,
                     allocation_pools=[{"start": "198.18.0.2", "end": "198.18.255.254"}])
        self.add("networks", name=name, id=identifier(tenant))
        self.add("subnets", name=name, network=name, cidr="10.0.0.0/16")
        self.add("routers", name=name, id=identifier(tenant + 0x10000), interfaces=[{"subnet": name}],
                 external_gateway_info={"network": external})
        self.addresses[f"qdhcp-{identifier(tenant)}"] = ["10.0.255.254"]
        self.addresses[self.router(tenant)] = ["10.0.0.1"]

    @staticmethod
    def router(tenant):
        return f"qrouter-{identifier(tenant + 0x10000)}"

    def add_port(self, tenant, n):
        mac, address = guest(tenant, n)
        self.add("ports", name=f"t{tenant}-{n}", network=f"t{tenant}", dns_name=f"guest{n}", mac_address=mac,
                 fixed_ips=[{"ip_address": address}])

    def add_floating_ip(self, tenant, n):
        address = str(ipaddress.ip_address("198.19.0.1") + len(self.topology["floatingips"]))
        self.add("floatingips", floating_network=self.external(tenant), floating_ip_address=address, port=f"t{tenant}-{n}")
        self.addresses[self.router(tenant)].append(address)
        return address

    def save(self):
        (self.folder / "topology.yaml").write_text("".join(
            f"{kind}: [\n" + ",\n".join(map(json.dumps, items)) + "]\n" for kind, items in self.topology.items()))

    def start(self, settings=""):
        (self.folder / "settings.ini").write_text(f"[DEFAULT]\n{settings}\n")
        self.process = here.start(f'cd {self.folder} && {ENTER} exec "$NETAGENT" --role=l3,dhcp,metadata '
                                  '--topology topology.yaml --state-path "$PWD/state" --config-file settings.ini 2>>log')

    def reload(self):
        self.process.send_signal(signal.SIGHUP)

    def await_address(self, netns, address, every=0.01):
        def present():
            assert self.process.poll() is None, (self.folder / "log").read_text()[-2000:]
            return holds(f"/run/netns/{netns}", [address])
        eventually(present, f"{netns} has {address}", PATIENCE, every)

    def await_addresses(self):
        for netns, addresses in self.addresses.items():
            self.await_address(netns, addresses[-1], every=0.05)

    def settle(self, seconds=3):
        """Wait for quiet, and return the CPU seconds so far."""
        history = []

        def quiet():
            history.append(agents_cpu())
            return len(history) > seconds and history[-1] - history[-1 - seconds] < 0.01 * seconds
        eventually(quiet, "netagent goes quiet", PATIENCE, every=1)
        return history[-1]

    def verify(self):
        """A figure counts only if the work was done."""
        done = here.run('"$NETAGENT" status --json')
        assert done.returncode == 0, f"netagent status: {done.stdout[:2000]}{done.stderr}"
        assert all(role["sync"]["ready"] for role in json.loads(done.stdout)["roles"]), "the sync is not over"
        assert all(holds(f"/run/netns/{netns}", addresses) for netns, addresses in self.addresses.items())


@contextlib.contextmanager
def cloud(tenants=1, ports=3, floating=1):
    with tempfile.TemporaryDirectory() as folder:
        made = Cloud(folder, tenants, ports, floating)
        try:
            yield made
        finally:
            if made.process:
                stop(made.process)
            kill_members()
            here.sh("ip -all netns delete; rm -rf /run/netagent /run/netagent-firewall", PATIENCE)
            eventually(lambda: not here.sh("ip -o link show type veth"), "the namespaces are gone", PATIENCE, every=1)
            # One request for all the bridges: each takes the kernel some 20 ms by itself.
            here.run("ip link set group 1 dev lo; ip link delete group 0; ip link set group 0 dev lo", PATIENCE)
