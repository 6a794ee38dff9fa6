"""Kea, the fastest other DHCP server, under the same client and with 1,000 reservations."""
import json
import tempfile
import time
from pathlib import Path

from meter import ENTER
from places import here, stop
from probes import packet_socket, storm

LEASES = {f"fa:16:3e:00:{n >> 8:02x}:{n & 255:02x}": f"10.0.{n >> 8}.{n & 255}" for n in range(10, 1010)}
SETUPS = {"lease file": (True, False), "memory only": (False, False), "memory, threads": (False, True)}


def measure(folder, persist, threads):
    """Reservations only and the same options, as Neutron sets up dnsmasq."""
    Path(folder, "kea.json").write_text(json.dumps({"Dhcp4": {
        "interfaces-config": {"interfaces": ["server"]},
        "lease-database": {"type": "memfile", "persist": persist, "name": f"{folder}/leases", "lfc-interval": 0},
        "multi-threading": {"enable-multi-threading": threads},
        "host-reservation-identifiers": ["hw-address"], "reservations-out-of-pool": True, "valid-lifetime": 86400,
        "loggers": [{"name": "kea-dhcp4", "severity": "ERROR", "output_options": [{"output": "stderr"}]}],
        "subnet4": [{
            "id": 1, "subnet": "10.0.0.0/16",
            "option-data": [{"name": name, "data": data} for name, data in {
                "routers": "10.0.0.1", "domain-name-servers": "10.0.0.2", "domain-name": "lab.test",
                "interface-mtu": "1500"}.items()],
            "reservations": [{"hw-address": mac, "ip-address": ip} for mac, ip in LEASES.items()]}]}}))
    kea = here.start(
        f"{ENTER} KEA_PIDFILE_DIR={folder} KEA_DHCP_DATA_DIR={folder} KEA_LOCKFILE_DIR=none "
        f"exec nsenter --net=/run/netns/kea kea-dhcp4 -c {folder}/kea.json")
    try:
        time.sleep(3)
        assert kea.poll() is None, kea.stdout.read()
        with packet_socket("/run/netns/kea-client", "eth0") as sock:
            return storm(sock, LEASES)
    finally:
        stop(kea)


def measure_setups():
    try:
        here.sh("""set -e; ip netns add kea; ip netns add kea-client
            ip -n kea link add server up type veth peer name eth0 netns kea-client
            ip -n kea address add 10.0.0.2/16 dev server; ip -n kea-client link set eth0 up""")
        with tempfile.TemporaryDirectory() as scratch:
            return {name: measure(scratch, *setup) for name, setup in SETUPS.items()}
    finally:
        here.run("ip netns del kea; ip netns del kea-client")
