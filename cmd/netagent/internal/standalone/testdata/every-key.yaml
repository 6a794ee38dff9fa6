# Every key, in every kind of mapping, for the test of the JSON Schema.
networks:
  - {name: public, id: 00000001-0000-4000-8000-000000000000, description: a, "router:external": true, mtu: 1500, admin_state_up: true, project_id: p}
  - {name: private, bridge: vmbr1}
  - {name: behind, "router:external": true, uplink: eth0}
subnets:
  - {name: out, id: 00000002-0000-4000-8000-000000000000, description: a, network: public, cidr: 203.0.113.0/24, ip_version: 4, enable_dhcp: false}
  - name: in
    network: private
    cidr: 10.0.0.0/24
    gateway_ip: 10.0.0.1
    allocation_pools: [{start: 10.0.0.2, end: 10.0.0.99}]
    dynamic_pool: {start: 10.0.0.100, end: 10.0.0.199, user_data: a, ssh_authorized_keys: [ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIMadeUp]}
    dns_nameservers: [192.0.2.53]
    host_routes: [{destination: 10.9.0.0/16, nexthop: 10.0.0.9}]
  - {network: private, cidr: "fd00::/64", gateway_ip: null, ipv6_ra_mode: slaac, ipv6_address_mode: slaac}
ports:
  - name: web
    id: 00000003-0000-4000-8000-000000000000
    description: a
    network: private
    mac_address: "fa:16:3e:00:00:10"
    fixed_ips: [{subnet: in, ip_address: 10.0.0.10}]
    dns_name: www
    user_data_file: every-key.yaml
    extra_dhcp_opts: [{opt_name: 26, opt_value: 1400, ip_version: 4}]
    device_id: a
    device_owner: compute:a
    project_id: p
routers:
  - name: edge
    id: 00000004-0000-4000-8000-000000000000
    description: a
    admin_state_up: true
    interfaces: [{subnet: in}]
    routes: [{destination: 10.9.0.0/16, nexthop: 10.0.0.9}]
    external_gateway_info:
      network: public
      enable_snat: true
      external_fixed_ips: [{ip_address: 203.0.113.2}]
      qos_policy: slow
      port_forwardings:
        - {description: a, protocol: udp, external_port: 53, internal_port_id: web, internal_ip_address: 10.0.0.10, internal_port: 5353}
floatingips:
  - name: whole
    id: 00000005-0000-4000-8000-000000000000
    description: a
    floating_network: public
    floating_ip_address: 203.0.113.10
    port: web
    fixed_ip_address: 10.0.0.10
    router: edge
    qos_policy: slow
  - name: shared
    floating_network: public
    port_forwardings: [{external_port_range: "8000:8010", internal_port_id: web, internal_port_range: "9000:9010"}]
qos_policies:
  - name: slow
    id: 00000006-0000-4000-8000-000000000000
    description: a
    bandwidth_limit_rules: [{direction: ingress, max_kbps: 1000, max_burst_kbps: 800}]
firewall_policies:
  - name: rules
    id: 00000007-0000-4000-8000-000000000000
    description: a
    firewall_rules:
      - name: a
        description: a
        enabled: true
        action: allow
        protocol: tcp
        ip_version: 4
        source_ip_address: 192.0.2.0/24
        destination_ip_address: 10.0.0.10
        source_port: "1024:65535"
        destination_port: 22
firewall_groups:
  - name: wall
    id: 00000008-0000-4000-8000-000000000000
    description: a
    admin_state_up: true
    ingress_firewall_policy: rules
    egress_firewall_policy: rules
    ports: [{network: private, router: edge}]
