"""The measurements that each set of agents goes through. A step returns its figures by label."""
import contextlib
import json
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from time import monotonic as now

import cloud
from agents import PATIENCE, await_wiring, cpu, settle, start, wipe
from cloud import HOST_NETNS, host, listing, outside
from meter import agents_cpu, footprint
from places import holds, say
from probes import dhcp_probe, latency, longest_gap, packet_socket, ping_probe, storm
from tenants import expected_addresses, named, ports_of

ROUNDS = 9  # of each change


def offer_probe(vm, port):
    return dhcp_probe(HOST_NETNS + vm.name, "eth0", port["mac_address"], port["fixed_ips"][0]["ip_address"])


def addresses_appear(wanted):
    """False if the agents hang: a minute with no work here or in the server."""
    t0, checked, before = now(), now(), cpu()
    for netns in wanted:
        while not holds(HOST_NETNS + netns, wanted[netns]):
            time.sleep(0.05)
            if now() > checked + 60:
                after = cpu()
                if sum(after[who] - before[who] for who in ("agents", "neutron-server")) < 4 or now() > t0 + PATIENCE:
                    say(f"hung: {netns} lacks some of {wanted[netns]}")
                    return False
                checked, before = now(), after
    return True


def empty(kind):
    start(kind)
    host.await_agents()
    settle()
    return footprint("0 tenants")


def cold(kind):
    for hung in range(3):
        wanted, before, t0 = expected_addresses(), settle(2), now()
        start(kind)
        if addresses_appear(wanted):
            wall = now() - t0
            await_wiring()
            wired, after = now() - t0, settle()
            return {"cold start: tries that hung": hung, "cold start: s until all addresses": wall,
                    "cold start: s until all ports are wired": wired,
                    **{f"cold start: CPU s until quiet, {who}": after[who] - before[who] for who in after}}
        wipe()
    raise AssertionError("three starts hung")


def memory(kind):
    before = agents_cpu()
    time.sleep(20)
    return {**footprint("at rest"), "at rest: CPU ms in 20 s": 1000 * (agents_cpu() - before)}


@contextlib.contextmanager
def machine(network):
    vm = cloud.VM(named(network), port_security_enabled=False)  # it speaks for other ports' MACs
    try:
        yield vm.boot()
    finally:
        vm.destroy()


def warm(kind):
    with machine("bench-0") as vm, ThreadPoolExecutor() as pool, contextlib.ExitStack() as undo:
        fip, over = cloud.floating_ip(vm), threading.Event()
        undo.callback(cloud.delete, "floatingips", fip)
        undo.callback(over.set)
        latency(ping_probe(fip))
        before = settle()
        gaps = [pool.submit(longest_gap, probe, PATIENCE, over) for probe in (offer_probe(vm, vm.port), ping_probe(fip))]
        host.agents("stop")
        start(kind)
        after = settle()
        footprint("")  # quiet, but not dead
    return {**{f"warm restart: CPU s, {who}": after[who] - before[who] for who in ("agents", "neutron-server")},
            "warm restart: DHCP gap, ms (floor 50)": gaps[0].result(),
            "warm restart: ping gap, ms (floor 50)": gaps[1].result()}


def big(kind):
    net = named("bench-big")
    if not cloud.api("GET", f"networks/{net['id']}/dhcp-agents")["agents"]:  # turning DHCP on schedules nothing
        agent = listing("agents", agent_type="DHCP agent")[0]
        cloud.api("POST", f"agents/{agent['id']}/dhcp-networks", {"network_id": net["id"]})
    before = settle(2)
    cloud.update("subnets", {"id": net["subnets"][0]}, enable_dhcp=True)
    after = settle()
    return {f"big network turned on: CPU s, {who}": after[who] - before[who] for who in ("agents", "neutron-server")}


def change(kind):
    def measure(label, collection, make, probe):
        before, times = settle(3)["agents"], []
        for _ in range(ROUNDS):
            item = make()
            try:
                times.append(latency(probe(item)))
            finally:
                cloud.delete(collection, item)
            settle(1)
        return {f"{label}: median ms": 1000 * statistics.median(times),
                f"{label}: CPU ms to add and remove": 1000 * (settle(3)["agents"] - before) / ROUNDS}
    with machine("bench-0") as small, machine("bench-big") as crowded:
        outside.sh("sysctl -w net.ipv4.neigh.eth0.retrans_time_ms=10")  # or ARP would round the times up to 1 s
        try:
            found = measure("floating IP", "floatingips", lambda: cloud.floating_ip(small), ping_probe)
        finally:
            outside.sh("sysctl -w net.ipv4.neigh.eth0.retrans_time_ms=1000")
        for label, vm in ("port on a small network", small), ("port on the big network", crowded):
            found |= measure(label, "ports", lambda: cloud.create("ports", network_id=vm.port["network_id"]),
                             lambda port: offer_probe(vm, port))
    return found


def dhcp(kind):
    """tc splices a veth onto the server's own device, so no packet crosses the switch."""
    net = named("bench-big")
    leases = {p["mac_address"]: p["fixed_ips"][0]["ip_address"] for p in ports_of(net)}
    mac = listing("ports", network_id=net["id"], device_owner="network:dhcp")[0]["mac_address"]
    server = host.netns(f"qdhcp-{net['id']}")
    device = next(link["ifname"] for link in json.loads(server.sh("ip -j link")) if link.get("address") == mac)
    try:
        host.sh("ip netns add bench")
        server.sh(f"""set -e
            ip link add bench up type veth peer name eth0 netns bench; ip -n bench link set eth0 up
            tc qdisc add dev bench clsact; tc qdisc add dev {device} clsact
            tc filter add dev bench ingress u32 match u32 0 0 action mirred ingress redirect dev {device}
            tc filter add dev {device} egress u32 match u32 0 0 action mirred egress redirect dev bench""")
        with packet_socket(HOST_NETNS + "bench", "eth0") as sock:
            return storm(sock, leases)
    finally:
        server.run(f"tc qdisc del dev {device} clsact; ip link del bench")
        host.run("ip netns del bench")
