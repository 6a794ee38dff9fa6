# A small cloud for `netagent --topology`: two guests behind a router, one of them with a floating IP.
#
#   uplink ── public ── router ── private ─┬─ web  10.0.0.10, floating IP 203.0.113.10
#                                          └─ db   10.0.0.20
#
# The keys are those of Neutron's API, and resources refer to each other by name. Ids, MACs and addresses that are left
# out are derived from the names, and stay the same. `netagent check --topology FILE` prints them.
# SIGHUP loads changes. docs/topology.md lists every key, and docs/standalone.md has a file for a real box.

networks:
  # A network is a Linux bridge, named "brq" and the first 11 characters of its id.
  # Join the uplink to this one: brq00000001-00.
  - name: public
    id: 00000001-0000-4000-8000-000000000000
    router:external: true

  # Join the guests to this one: brq00000002-00.
  - name: private
    id: 00000002-0000-4000-8000-000000000000
    mtu: 1500

subnets:
  - name: public-v4
    network: public
    cidr: 203.0.113.0/24
    # The upstream router, which is not ours.
    gateway_ip: 203.0.113.1
    enable_dhcp: false
    # Addresses that are left out come from here. On a real LAN, name a range that nothing else uses.
    allocation_pools:
      - {start: 203.0.113.2, end: 203.0.113.99}

  # The gateway is the first address, 10.0.0.1. DHCP and DNS answer from the last, 10.0.0.254.
  - name: private-v4
    network: private
    cidr: 10.0.0.0/24

ports:
  # DHCP knows a guest by its MAC.
  - name: web
    network: private
    mac_address: fa:16:3e:00:00:10
    dns_name: web
    fixed_ips:
      - ip_address: 10.0.0.10

  - name: db
    network: private
    mac_address: fa:16:3e:00:00:20
    dns_name: db
    fixed_ips:
      - ip_address: 10.0.0.20

routers:
  - name: router
    external_gateway_info:
      network: public
      # Guests without a floating IP reach the outside from the router's own address.
      enable_snat: true
      external_fixed_ips:
        - ip_address: 203.0.113.2
    interfaces:
      - subnet: private-v4

floatingips:
  - floating_network: public
    floating_ip_address: 203.0.113.10
    port: web
