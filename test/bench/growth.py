"""How netagent's time and memory grow with tenants, ports and floating IPs; and its DNS beside dnsmasq's.

It runs in standalone mode, where every change also parses the whole file. CPU includes child processes.
"""
import argparse
import json
import re
import signal
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic as now

import dns
import report
from meter import agents_cpu, cgroup, footprint
from places import say, stop
from probes import latency, longest_gap, packet_socket, storm
from standalone import BOX, PATIENCE, bridge, cloud, guest, offer_probe, require_box

ROUNDS = 5  # of each change


def kernel_mib():
    """Of the whole machine, so other work blurs it. Caches that the kernel can drop are left out."""
    text = Path("/proc/meminfo").read_text()
    return sum(map(int, re.findall(r"^(?:SUnreclaim|Percpu|VmallocUsed): *(\d+)", text, re.MULTILINE))) / 1024


def cold_start(site):
    time.sleep(3)  # the kernel frees earlier namespaces in the background
    kernel, before, t0 = kernel_mib(), agents_cpu(), now()
    site.start()
    site.await_addresses()
    found = {"cold start: s until all addresses": now() - t0, "cold start: CPU s": site.settle() - before}
    time.sleep(10)  # netagent returns memory within this time
    found |= {**footprint("at rest"), "at rest: the kernel's memory, MiB": kernel_mib() - kernel}
    site.verify()
    return found


def changes(site, label, change, await_effect):
    before, times = site.settle(1), []
    for n in range(ROUNDS):
        made = change(n)
        site.save()
        t0 = now()
        site.reload()
        await_effect(made)
        times.append(now() - t0)
        after = site.settle(1)
    return {f"{label}: median ms": 1000 * statistics.median(times), f"{label}: CPU ms": 1000 * (after - before) / ROUNDS}


def warm_restart(site, tenants):
    """The gap is the worst of five networks, spread over the order in which they are restored."""
    over, before = threading.Event(), site.settle(1)
    sample = [1 + n * (tenants - 1) // 4 for n in range(5)]
    with ThreadPoolExecutor(len(sample)) as pool:
        gaps = [pool.submit(longest_gap, offer_probe(tenant, 0), PATIENCE, over) for tenant in sample]
        try:
            stop(site.process)
            site.start()
            for tenant in sample:
                latency(offer_probe(tenant, 1))
            time.sleep(0.2)
        finally:
            over.set()
    found = {"warm restart: CPU s": site.settle() - before,
             "warm restart: DHCP gap, ms (floor 50)": max(gap.result() for gap in gaps)}
    site.verify()
    return found


def tenants(count):
    with cloud(tenants=count) as site:
        found = cold_start(site)
        before = agents_cpu()
        time.sleep(30)  # addresses on a port that hears nothing are announced again for half a minute
        rested = agents_cpu()
        time.sleep(40)  # one sweep for drift
        return found | {"the next 30 s: CPU ms a second": 1000 * (rested - before) / 30,
                        "at rest: CPU ms a second": 1000 * (agents_cpu() - rested) / 40} | warm_restart(site, count)


def ports(count):
    with cloud(ports=count) as site:
        def add(n):
            site.add_port(1, count + n)
            return count + n
        found = cold_start(site) | changes(site, "one more port", add, lambda n: latency(offer_probe(1, n)))
        with packet_socket(BOX, bridge(1)) as sock:
            return found | storm(sock, dict(guest(1, n) for n in range(count)))


def floating(count):
    with cloud(ports=count + ROUNDS, floating=count) as site:
        return cold_start(site) | changes(site, "one more floating IP", lambda n: site.add_floating_ip(1, count + n),
                                          lambda address: site.await_address(site.router(1), address))


def live(count):
    """A new tenant arrives early in a cold start, behind all the others."""
    with cloud(tenants=count) as site:
        def built():
            return len(list(Path("/run/netns").glob("qrouter-*")))
        site.start()
        while built() < count // 10 and site.process.poll() is None:
            time.sleep(0.01)
        site.add_tenant(count + 1)
        site.add_port(count + 1, 0)
        address = site.add_floating_ip(count + 1, 0)
        site.save()
        t0 = now()
        site.reload()
        site.await_address(site.router(count + 1), address)
        return {"new router during a cold start: ms": 1000 * (now() - t0), "routers not yet begun by then": count + 1 - built()}


# By name: the heading of the table, the measurement, and its columns.
PARTS = {"tenants": ("Tenants", tenants, [50, 500]), "ports": ("Ports on a network", ports, [1000, 10000]),
         "floating": ("Floating IPs on a router", floating, [100, 1000]), "live": ("Tenants", live, [500]),
         "dns": ("DNS queries per server CPU second", dns.measure, ["netagent", "dnsmasq"])}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=PARTS, action="append", help="may be repeated")
    parser.add_argument("--sizes", type=int, nargs="+", help="in the place of each part's own")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    if args.sizes and not 1 <= min(args.sizes) <= max(args.sizes) <= 20000:
        parser.error("sizes go from 1 to 20000")
    require_box()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    run = {"machine": report.machine()}
    with cgroup():
        for name in args.only or PARTS:
            heading, measure, columns = PARTS[name]
            results = run[name] = {}
            for column in args.sizes if args.sizes and name != "dns" else columns:
                say(f"{name}: {column}")
                results[str(column)] = measure(column)
            labels = next(iter(results.values()))
            rows = [[label, *(report.number(found[label]) for found in results.values())] for label in labels]
            print(report.table([[heading, *results], *rows]), end="\n\n", flush=True)
            if args.json:
                args.json.write_text(json.dumps(run, indent=1) + "\n")


if __name__ == "__main__":
    main()
