"""Stress the stock agents and netagent in turn on the same tenants, measuring from outside only; then Kea.

It needs a one-host lab of its own. The tenants stay, so a second run in that lab skips making them (and has no
figure for 0 tenants).
"""
import argparse
import json
import os
import signal
import sys
from pathlib import Path

import kea
import report
import steps
from agents import SETS, wipe
from cloud import listing
from meter import cgroup
from places import here, say
from tenants import named, populate, ports_of, shelve_big

STEPS = {step.__name__: step for step in (steps.cold, steps.memory, steps.warm, steps.big, steps.change, steps.dhcp)}
FAULTS = (AssertionError, OSError, LookupError)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--agents", type=lambda text: text.split(","), default=",".join(SETS),
                        help="native and dnsmasq are netagent's DHCP back ends; default: %(default)s")
    parser.add_argument("--tenants", type=int, default=50)
    parser.add_argument("--ports", type=int, default=1000, help="on the big network, when it is made")
    parser.add_argument("--only", choices=STEPS, action="append", help="may be repeated; what a step needs runs too")
    parser.add_argument("--json", type=Path, required=True, help="is rewritten after each step")
    args = parser.parse_args()
    if not set(args.agents) <= set(SETS) or min(args.tenants, args.ports) < 1:
        parser.error(f"agents are {', '.join(SETS)}; tenants and ports are at least 1")
    if not os.access(os.environ.get("NETAGENT", ""), os.X_OK):
        parser.error("set NETAGENT to the absolute path of the binary")
    return args


def versions():
    packages = {"Neutron": "python3-neutron", "dnsmasq": "dnsmasq-base", "Kea": "kea-dhcp4-server",
                "Open vSwitch": "openvswitch-switch", "RabbitMQ": "rabbitmq-server"}
    status = Path("/var/cache/netagent-lab", os.environ["LAB_SUITE"], "var/lib/dpkg")

    def version(package):
        debian = here.run(f"dpkg-query --admindir={status} -W -f '${{Version}}' {package}").stdout
        return debian.rpartition(":")[2].partition("-")[0]
    return {"netagent": here.sh('"$NETAGENT" --version').split()[-1],
            **{name: version(package) for name, package in packages.items()}}


def main():
    args = parse_arguments()
    chosen = {"cold", *(args.only or STEPS)}
    if chosen & {"change", "dhcp"}:
        chosen.add("big")
    run = {"machine": report.machine(), "versions": versions(), "tenants": args.tenants, "ports": args.ports,
           "results": {kind: {} for kind in args.agents}, "kea": {}, "failures": []}

    def attempt(what, measure, results):
        say(what)
        try:
            results |= (found := measure())
            say(json.dumps(found))
            return True
        except FAULTS as error:
            run["failures"].append(f"{what}: {error}")
            say(f"FAILED {run['failures'][-1]}")
            return False
        finally:
            args.json.write_text(json.dumps(run, indent=1) + "\n")

    def each_set(*todo):
        for kind, results in run["results"].items():
            wipe()
            for step in todo:
                if not attempt(f"{kind}: {step.__name__}", lambda: step(kind), results) and step is steps.cold:
                    break
            shelve_big()
        wipe()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with cgroup():
        if "memory" in chosen and not listing("networks"):
            each_set(steps.empty)
        populate(args)
        run["ports"] = len(ports_of(named("bench-big")))
        each_set(*(step for name, step in STEPS.items() if name in chosen))
        if "dhcp" in chosen:
            attempt("Kea", kea.measure_setups, run["kea"])
    print(report.markdown(run, everything=True))
    sys.exit("\n".join(run["failures"]) or 0)


if __name__ == "__main__":
    main()
