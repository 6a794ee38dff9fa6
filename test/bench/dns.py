"""A network's resolver under dnsperf: netagent's own, or a dnsmasq that has the same names and upstream server."""
import re

from meter import ENTER, agents_cpu
from places import eventually, here, stop
from standalone import bridge, cloud, guest

GUESTS, SECONDS = 1000, 3
CLIENT = "10.0.0.10"  # the upstream server is here too
SERVERS = {"netagent": "10.0.255.254", "dnsmasq": "10.0.0.20"}
DNSMASQ = "dnsmasq --keep-in-foreground --user=root --pid-file= --conf-file=/dev/null --no-resolv --no-hosts"
# By label: the names, and dnsperf's pace. dnsmasq's cache holds 150 names.
LOADS = {"guests' names, 100 at once": ([f"guest{n}.openstacklocal" for n in range(GUESTS)], "-q 100"),
         "guests' names, 2,000 a second": ([f"guest{n}.openstacklocal" for n in range(GUESTS)], "-Q 2000"),
         "cached outside names, 100 at once": ([f"n{n}.example.org" for n in range(50)], "-q 100")}


def join(name, address):
    here.sh(f"""set -e; ip netns add {name}
        ip link add v{name} up master {bridge(1)} type veth peer name eth0 netns {name}
        ip -n {name} address add {address}/16 dev eth0; ip -n {name} link set eth0 up; ip -n {name} link set lo up""")
    return here.netns(name)


def rate(client, server, queries, pace):
    """Only answers without an error count."""
    before = agents_cpu()
    output = client.sh(f"dnsperf -s {server} -d {queries} -l {SECONDS} -t 1 {pace}")
    answered = re.search(r"NOERROR (\d+)", output)
    assert answered, output
    return int(answered[1]) / (agents_cpu() - before)


def measure(kind):
    with cloud(ports=GUESTS) as site:
        site.start(f"dnsmasq_dns_servers = {CLIENT}")
        site.await_addresses()
        site.settle()
        client, found = join("client", CLIENT), {}
        helpers = [client.start(f"exec {DNSMASQ} --address=/example.org/192.0.2.1 --local-ttl=3600")]
        try:
            if kind == "dnsmasq":
                stop(site.process)
                hosts = site.folder / "hosts"
                hosts.write_text("".join(f"{guest(1, n)[1]} guest{n}.openstacklocal guest{n}\n" for n in range(GUESTS)))
                join("peer", SERVERS[kind])
                helpers.append(here.start(f"{ENTER} exec nsenter --net=/run/netns/peer {DNSMASQ} "
                                          f"--addn-hosts={hosts} --server={CLIENT} --bind-dynamic --local-service"))
            eventually(lambda: "192.0.2.1" in client.run(f"dig +short +time=1 @{SERVERS[kind]} example.org").stdout,
                       f"{kind} resolves a name")
            for label, (names, pace) in LOADS.items():
                (site.folder / "queries").write_text("".join(f"{name} A\n" for name in names))
                found[label] = rate(client, SERVERS[kind], site.folder / "queries", pace)
            return found
        finally:
            for helper in helpers:
                stop(helper)
