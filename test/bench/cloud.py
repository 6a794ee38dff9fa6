"""The lab as a tenant sees it: Neutron's API, and machines that are network namespaces."""
import ipaddress
import json
import os
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

from places import Place, eventually

if not os.path.exists("/run/sealed-lab"):
    raise SystemExit("this runs only inside a lab: make bench")

LAB, LAB_DIR = os.environ["LAB"], Path(os.environ["LAB_DIR"])
API = "http://198.51.100.1:9696/v2.0/"
PROJECT = "a" * 32
OUTSIDE6 = "2001:db8:ffff::1"
LEASE_SCRIPT = '#!/bin/sh\n[ "$1" = bound ] && env\nexit 0\n'


def api(method, path, body=None):
    request = urllib.request.Request(
        API + path, json.dumps(body).encode() if body is not None else None,
        {"Content-Type": "application/json"}, method=method)
    try:
        with urllib.request.urlopen(request, timeout=300) as reply:
            text = reply.read()
    except urllib.error.HTTPError as error:
        raise AssertionError(f"{method} {path}: {error.code} {error.read().decode()}") from None
    return json.loads(text) if text else None


def create(collection, **fields):
    return api("POST", collection, {collection[:-1]: {"project_id": PROJECT, **fields}})[collection[:-1]]


def update(collection, item, **fields):
    return api("PUT", f"{collection}/{item['id']}", {collection[:-1]: fields})[collection[:-1]]


def delete(collection, item):
    api("DELETE", f"{collection}/{item['id']}")


def listing(collection, **filters):
    return api("GET", f"{collection}?{urllib.parse.urlencode(filters)}")[collection]


class Host(Place):
    def __init__(self, name):
        self.name = name
        super().__init__(["nsenter", "-t", (LAB_DIR / "pid" / name).read_text().strip(), "-n", "-m", "-u"])

    def agents(self, verb):
        subprocess.run([LAB, "agents", self.name, verb], check=True)

    def await_agents(self):
        """Wait for a fresh report of both agents: the API calls a stopped agent alive for 75 s."""
        since = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime())

        def alive():
            return {a["agent_type"] for a in listing("agents", host=self.name) if a["heartbeat_timestamp"] >= since}
        eventually(lambda: {"L3 agent", "DHCP agent"} <= alive(), f"agents of {self.name} report in", 120)


host, outside = Host("host1"), Place(["ip", "netns", "exec", "outside"])
HOST_NETNS = f"/proc/{int((LAB_DIR / 'pid/host1').read_text())}/root/run/netns/"


class VM(Place):
    """A Neutron port, bound and wired to br-int as Nova would, with a namespace behind it."""

    def __init__(self, network, **fields):
        self.port = create("ports", **{
            "network_id": network["id"], "device_owner": "compute:nova", "device_id": os.urandom(16).hex(),
            "binding:host_id": host.name, **fields})
        self.name = "vm" + self.port["id"][:11]
        self.mac = self.port["mac_address"]
        super().__init__(host.netns(self.name).prefix)
        # The userspace datapath does not finish offloaded checksums.
        host.sh(f"""set -e
            ip netns add {self.name}
            ip link add {self.name} type veth peer name eth0 address {self.mac} netns {self.name}
            sysctl -qw net.ipv6.conf.{self.name}.disable_ipv6=1
            ip link set {self.name} up
            ovs-vsctl add-port br-int {self.name} tag=4095 -- set interface {self.name} \
                external_ids:iface-id={self.port['id']} external_ids:attached-mac={self.mac}""")
        self.sh("ethtool -K eth0 tx off; sysctl -qw net.ipv6.conf.eth0.disable_ipv6=0; ip link set lo up")

    def lease(self):
        """One exchange by busybox udhcpc: the lease's fields, empty with no answer."""
        script = LAB_DIR / "lease.sh"
        if not script.exists():
            script.write_text(LEASE_SCRIPT)
            script.chmod(0o755)
        done = self.run(f"env -i /bin/busybox udhcpc -i eth0 -f -n -q -T1 -t3 -s {script} -O mtu -O staticroutes")
        return dict(line.split("=", 1) for line in done.stdout.splitlines() if "=" in line and line[0].islower())

    def boot(self):
        """Take a lease and configure eth0 from it, as a guest would."""
        self.sh("ip link set eth0 up")  # a lease will do: a served port may stay DOWN
        lease = eventually(self.lease, f"a lease for {self.name}")
        self.sh(f"ip address replace {lease['ip']}/{lease['mask']} dev eth0")
        routes = lease.get("staticroutes", "").split() or (["default", lease["router"]] if "router" in lease else [])
        for to, via in zip(routes[::2], routes[1::2]):
            self.sh(f"ip route replace {to} dev eth0" + ("" if via == "0.0.0.0" else f" via {via}"))
        return self

    def destroy(self):
        host.run(f"ovs-vsctl del-port {self.name}; ip link del {self.name}; ip netns del {self.name}")
        delete("ports", self.port)


def external():
    """The one external network; `outside` is its gateway."""
    if found := listing("networks", name="external"):
        return found[0]
    net = create("networks", name="external", **{
        "router:external": True, "provider:network_type": "flat", "provider:physical_network": "physnet"})
    create("subnets", network_id=net["id"], cidr="203.0.113.0/24", ip_version=4, enable_dhcp=False)
    create("subnets", network_id=net["id"], cidr="2001:db8:ffff::/64", ip_version=6, enable_dhcp=False,
           gateway_ip=OUTSIDE6)
    return net


def subnet(net, cidr, **fields):
    return create("subnets", network_id=net["id"], cidr=cidr, ip_version=ipaddress.ip_network(cidr).version, **fields)


def network(cidr, **subnet_fields):
    net = create("networks", mtu=1500)
    return net, subnet(net, cidr, **subnet_fields)


def router(a_subnet):
    made = create("routers", external_gateway_info={"network_id": external()["id"]})
    api("PUT", f"routers/{made['id']}/add_router_interface", {"subnet_id": a_subnet["id"]})


def floating_ip(vm):
    return create("floatingips", floating_network_id=external()["id"], port_id=vm.port["id"])
