"""What the agents must serve: many small tenants, and one network with many ports."""
import subprocess

import cloud
from agents import settle, start, wipe
from cloud import host, listing, outside
from places import say


def insert_ports(subnet, count):
    """Running machines' ports, put straight into the database while no agent runs: even in bulk the API takes
    0.2 s a port. They are bound, as the server sleeps for seconds on each unbound port that is declared ready."""
    net, sub = subnet["network_id"], subnet["id"]
    subprocess.run(["mariadb", "neutron"], check=True, text=True, input="".join(f"""
        set @id = uuid(), @ip = inet_ntoa(inet_aton('10.0.0.100') + {n});
        insert standardattributes (resource_type, created_at, updated_at) values ('ports', now(), now());
        insert ports set id = @id, project_id = '{cloud.PROJECT}', name = 'bench', network_id = '{net}',
            mac_address = 'fa:16:3f:00:{n >> 8:02x}:{n & 255:02x}', admin_state_up = 1, status = 'ACTIVE',
            device_id = uuid(), device_owner = 'compute:nova', standard_attr_id = last_insert_id();
        insert ml2_port_bindings (port_id, host, vif_type) values (@id, 'elsewhere', 'ovs');
        insert portsecuritybindings (port_id, port_security_enabled) values (@id, 1);
        insert ipallocations (port_id, ip_address, subnet_id, network_id) values (@id, @ip, '{sub}', '{net}');
        insert ipamallocations (ip_address, status, ipam_subnet_id)
            select @ip, 'ALLOCATED', id from ipamsubnets where neutron_subnet_id = '{sub}';
        """ for n in range(count)))


def populate(args):
    """Make what is missing. A network gets its name last, when its tenant is whole."""
    external, have = cloud.external(), {net["name"] for net in listing("networks", fields="name")}
    wanted = ["bench-big", *(f"bench-{n}" for n in range(args.tenants))]
    assert have <= {"external", *wanted}, "the lab holds other networks, or more tenants: use a fresh one"
    host.agents("stop")
    if not listing("subnets", cidr="198.18.0.0/16"):
        cloud.subnet(external, "198.18.0.0/16", enable_dhcp=False)
        outside.sh("ip address replace 198.18.0.1/16 dev eth0")
    for name in (name for name in wanted if name not in have):
        if name == "bench-big":
            net, subnet = cloud.network("10.0.0.0/16", enable_dhcp=False)
            insert_ports(subnet, args.ports)
        else:
            net, subnet = cloud.network("10.0.0.0/24")
            insert_ports(subnet, 3)
            cloud.router(subnet)
            cloud.create("floatingips", floating_network_id=external["id"], port_id=ports_of(net)[0]["id"])
        cloud.update("networks", net, name=name)
        say(f"made {name}")
    shelve_big()
    for _ in range(3):  # The first start also schedules, and makes and binds ports: no set may be charged for that.
        if len(listing("ports", device_owner="network:dhcp", fields="id")) < args.tenants:
            wipe()
            start(args.agents[0])
            settle()


def named(name):
    return listing("networks", name=name)[0]


def shelve_big():
    """The big network has DHCP only from the step `big` on, so the figures before it are the tenants' alone."""
    for net in listing("networks", name="bench-big"):
        cloud.update("subnets", {"id": net["subnets"][0]}, enable_dhcp=False)
        settle(2)
        for port in listing("ports", network_id=net["id"], device_owner="network:dhcp"):
            cloud.delete("ports", port)


def ports_of(net):
    return listing("ports", network_id=net["id"], name="bench")


def expected_addresses():
    wanted = {}
    for owner in "dhcp", "router_interface", "router_gateway":
        for port in listing("ports", device_owner=f"network:{owner}"):
            netns = f"qdhcp-{port['network_id']}" if owner == "dhcp" else f"qrouter-{port['device_id']}"
            wanted.setdefault(netns, []).extend(i["ip_address"] for i in port["fixed_ips"] if "." in i["ip_address"])
    for fip in listing("floatingips"):
        wanted[f"qrouter-{fip['router_id']}"].append(fip["floating_ip_address"])
    return wanted
