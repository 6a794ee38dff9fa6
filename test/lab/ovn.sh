# shellcheck shell=bash
# LAB_L2=ovn: ML2/OVN in the place of the broker and all agents, for the benchmark to compare with.

ovn=$cache/ovn
northbound=tcp:$controller:6641
southbound=tcp:$controller:6642

uses_ovn() { [[ $LAB_L2 == ovn ]]; }

! uses_ovn || PATH=$ovn/usr/bin:$PATH

# The packages are only unpacked, beside the root, so no other lab sees them. Neutron's parts are in the root already.
install_ovn() (
  uses_ovn || exit 0
  exec 9>"$root.lock"
  flock 9
  [[ ! -d $ovn ]] || exit 0
  local folder=/tmp/ovn package
  rm -rf "${root:?}$folder"
  mkdir -p "$root$folder/files"
  cp -L --remove-destination /etc/resolv.conf "$root/etc/resolv.conf"
  in_root apt-get -qq -o Acquire::Retries=3 update
  in_root env -C $folder apt-get -qq -o Acquire::Retries=3 -o APT::Sandbox::User=root download ovn-{common,central,host}
  for package in "$root$folder"/*.deb; do dpkg-deb --extract "$package" "$root$folder/files"; done
  mv -T "$root$folder/files" "$ovn"
  rm -r "${root:?}$folder"
)

# The server reads this after the usual settings. It has no RPC worker, and so needs no broker.
write_ovn_server_config() {
  cat >>"$LAB_DIR/controller/server.ini" <<CONF

[DEFAULT]
transport_url = fake://
service_plugins = ovn-router,qos,port_forwarding,segments
rpc_workers = 0
dhcp_agent_notification = false

[ml2_type_geneve]
vni_ranges = 2:4000
max_header_size = 38

[ovn]
ovn_nb_connection = $northbound
ovn_sb_connection = $southbound
ovn_metadata_enabled = true
dns_servers = 203.0.113.1
CONF
}

# start_ovn_database nb|sb SCHEMA TABLE PORT
start_ovn_database() {
  ovsdb-tool create "/run/ovn/$1.db" "$ovn/usr/share/ovn/ovn-$1.ovsschema"
  spawn "ovn-$1" ovsdb-server "/run/ovn/$1.db" --unixctl="/run/ovn/$1.ctl" --remote="punix:/run/ovn/ovn$1_db.sock" \
    --remote="db:$2,$3,connections"
  # The default probe of 5 s would drop a busy neutron-server.
  await 60 "OVN's database $1" "ovn-$1ctl" --inactivity-probe=60000 set-connection "ptcp:$4:$controller"
}

start_ovn_central() {
  write_ovn_server_config
  mkdir /run/ovn
  start_ovn_database nb OVN_Northbound NB_Global 6641
  start_ovn_database sb OVN_Southbound SB_Global 6642
  spawn ovn-northd ovn-northd
}

# start_ovn_host NUMBER
start_ovn_host() {
  local name=host$1
  cat >"$LAB_DIR/$name/ovn_metadata_agent.ini" <<CONF
[DEFAULT]
metadata_workers = 0

[ovs]
ovsdb_connection = unix:/run/openvswitch/db.sock

[ovn]
ovn_sb_connection = $southbound
CONF
  on "$name" mkdir /run/ovn
  on "$name" ovs-vsctl set bridge br-int fail_mode=secure -- set open . external_ids:{system-id,hostname}="$name" \
    external_ids:ovn-{remote="$southbound",remote-probe-interval=60000,encap-type=geneve,encap-ip="$controller$1"} \
    external_ids:ovn-{bridge-datapath-type=netdev,bridge-mappings=physnet:br-phys,cms-options=enable-chassis-as-gw}
  start_ovn_controller "$name"
  start_ovn_metadata_agent "$name"
}

start_ovn_controller() { spawn_on "$1" ovn-controller ovn-controller unix:/run/openvswitch/db.sock; }

start_ovn_metadata_agent() {
  spawn_on "$1" ovn-metadata neutron-ovn-metadata-agent --config-file "$LAB_DIR/$1/neutron.conf" \
    --config-file "$LAB_DIR/$1/metadata_agent.ini" --config-file "$LAB_DIR/$1/ovn_metadata_agent.ini"
}

ovn_host_alive() { [[ $(ask_server "agents?host=$1") == *neutron-ovn-metadata-agent* ]]; }

# boot_ovn MODE...: only the number of modes counts.
boot_ovn() {
  local n
  start_management "$controller" 02:00:00:00:00:01
  write_server_config
  start_database
  start_ovn_central
  start_server
  start_fabric
  for n in $(seq $#); do
    write_host_config "$n" legacy
    start_host "$n"
    start_ovn_host "$n"
  done
  for n in $(seq $#); do await 240 "OVN on host$n" ovn_host_alive "host$n"; done
}
