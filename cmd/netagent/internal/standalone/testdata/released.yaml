# released.txt is what the released build's `netagent check` printed for this file. Neither may change.
networks:
  - {name: public, "router:external": true}
  - {name: private}
  - {name: tight, id: 00000002-0000-4000-8000-000000000000, mtu: 1400}
  - {name: bare}
  - {name: asleep, admin_state_up: false}
subnets:
  - {name: out, network: public, cidr: 203.0.113.0/24, enable_dhcp: false}
  - {name: out6, network: public, cidr: "2001:db8:ffff::/64", enable_dhcp: false}
  - name: in
    network: private
    cidr: 10.0.0.0/24
    allocation_pools: [{start: 10.0.0.200, end: 10.0.0.220}, {start: 10.0.0.5, end: 10.0.0.40}]
  - {name: second, network: private, cidr: 10.0.1.0/24}
  - {name: auto, network: private, cidr: "2001:db8:1::/64", ipv6_ra_mode: slaac, ipv6_address_mode: slaac}
  - {name: leased, network: private, cidr: "2001:db8:2::/64", ipv6_address_mode: dhcpv6-stateful}
  - {network: tight, cidr: 10.1.0.0/29, gateway_ip: null}
  - {network: asleep, cidr: 10.2.0.0/16}
ports:
  - {name: web, network: private, mac_address: "fa:16:3e:00:00:10", dns_name: www, fixed_ips: [{ip_address: 10.0.0.10}]}
  - {name: Web, network: private}
  - {name: www, network: private, fixed_ips: [{subnet: second}, {subnet: second}, {subnet: in}]}
  - {name: "my laptop (old)", network: private}
  - {name: "7", network: private, fixed_ips: []}
  - {id: 00000003-0000-4000-8000-000000000000, network: private}
  - {name: dhcp, network: tight, device_owner: "network:dhcp"}
  - {name: a_1, network: tight}
  - {name: b.example.org, network: tight}
  - {name: localhost, network: tight}
  - {name: host-10-1-0-1, network: tight}
  - {name: c, network: tight}
  - {name: sleeper, network: asleep}
routers:
  - {name: edge, external_gateway_info: {network: public}, interfaces: [{subnet: in}, {subnet: second}, {subnet: auto}]}
  - {name: spare, external_gateway_info: {network: public, external_fixed_ips: [{subnet: out}]}, interfaces: [{subnet: in, ip_address: 10.0.0.2}]}
floatingips:
  - {floating_network: public, floating_ip_address: 203.0.113.10, port: web}
  - {floating_network: public, port: Web}
  - {name: reserved, floating_network: public}
