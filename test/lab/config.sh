# shellcheck shell=bash
# Neutron's config files. netagent and the stock agents read the same ones.

# write_neutron_conf NAME
write_neutron_conf() {
  local dir=$LAB_DIR/$1 queues
  queues=$(queue_options)
  mkdir -p "$dir/state"
  cat >"$dir/neutron.conf" <<CONF
[DEFAULT]
host = $1
state_path = $dir/state
transport_url = $(transport_url)
core_plugin = ml2
service_plugins = router,qos,port_forwarding,conntrack_helper,ndp_proxy,segments$(service_plugins)
auth_strategy = noauth
api_paste_config = /usr/share/neutron-common/api-paste.ini
api_workers = 1
rpc_workers = 1
rpc_state_report_workers = 0
notify_nova_on_port_status_changes = false
notify_nova_on_port_data_changes = false
dns_domain = lab.test.
dhcp_agents_per_network = 2
debug = ${LAB_DEBUG:-false}

[agent]
root_helper = env
report_interval = 10

[oslo_concurrency]
lock_path = \$state_path/lock

[oslo_messaging_notifications]
driver = noop

[oslo_messaging_rabbit]
$queues
CONF
}

# Linux bridges carry tenants by VXLAN, which needs no 802.1Q in the kernel.
write_server_config() {
  local tenant_type=vlan
  [[ $LAB_L2 != linuxbridge ]] || tenant_type=vxlan
  ! uses_ovn || tenant_type=geneve
  write_neutron_conf controller
  cat >"$LAB_DIR/controller/server.ini" <<CONF
[DEFAULT]
ipv6_pd_enabled = $([[ $LAB_SUITE == bookworm ]] && echo true || echo false)

[database]
connection = mysql+pymysql://root@/neutron?unix_socket=/run/mysqld/mysqld.sock

[experimental]
linuxbridge = true

[ml2]
type_drivers = flat,$tenant_type
tenant_network_types = $tenant_type
mechanism_drivers = $LAB_L2
extension_drivers = port_security,qos,subnet_dns_publish_fixed_ip

[ml2_type_vlan]
network_vlan_ranges = physnet:2:4000

[ml2_type_vxlan]
vni_ranges = 2:4000

[quotas]
quota_driver = neutron.db.quota.driver_null.DbQuotaDriverNull

[service_providers]
$(service_providers)
CONF
}

# write_host_config NUMBER MODE
write_host_config() {
  local dir=$LAB_DIR/host$1 extensions=port_forwarding,conntrack_helper nova=$controller
  ! emulated || nova=$vm_address
  # With conntrack_helper, the stock agent in mode dvr raises on every distributed router and retries it.
  [[ $2 != dvr ]] || extensions=port_forwarding
  extensions=${LAB_L3_EXTENSIONS-$extensions}$(service_extensions)
  write_neutron_conf "host$1"
  chown neutron: "$dir/state"
  mkdir "$dir/l2-state"
  cat >"$dir/l3_agent.ini" <<CONF
[DEFAULT]
interface_driver = $LAB_L2
agent_mode = $2
radvd_user = root

[agent]
extensions = ${extensions#,}

[ovs]
ovsdb_connection = unix:/run/openvswitch/db.sock
CONF
  cat >"$dir/dhcp_agent.ini" <<CONF
[DEFAULT]
interface_driver = $LAB_L2
enable_isolated_metadata = true
dnsmasq_dns_servers = 203.0.113.1

[ovs]
ovsdb_connection = unix:/run/openvswitch/db.sock
CONF
  cat >"$dir/metadata_agent.ini" <<CONF
[DEFAULT]
nova_metadata_host = $nova
metadata_proxy_shared_secret = lab-secret
metadata_workers = 1
CONF
  # The L2 agent runs as root, and so keeps out of the state_path of the user neutron.
  cat >"$dir/l2_agent.ini" <<CONF
[DEFAULT]
state_path = $dir/l2-state

[agent]
polling_interval = 1
enable_distributed_routing = $([[ $2 == dvr* ]] && echo true || echo false)

[ovs]
datapath_type = netdev
bridge_mappings = physnet:br-phys
# Tests pause this agent, and it can hang for good if the switch drops it meanwhile.
of_inactivity_probe = 600
ovsdb_connection = unix:/run/openvswitch/db.sock

[linux_bridge]
physical_interface_mappings = physnet:phys

[vxlan]
local_ip = ${controller}$1

[securitygroup]
firewall_driver = noop
CONF
  printf '[agent]\nroot_helper = sudo\n' >"$dir/as-neutron.ini"
  : >"$dir/as-root.ini"
  : >"$dir/extra.ini"
  write_services_config "host$1"
}
