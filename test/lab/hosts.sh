# shellcheck shell=bash
# A host: a network, mount and UTS namespace with its own /run, switch and agents.

# on HOST COMMAND...
on() {
  local name=$1
  shift
  nsenter -t "$(pid_of "$name")" -n -m -u env -C "$PWD" "$@"
}

# spawn_on HOST NAME COMMAND...
spawn_on() { spawn "$1-$2" nsenter -t "$(pid_of "$1")" -n -m -u "${@:3}"; }

# start_host NUMBER
start_host() {
  local n=$1 name=host$1 pid datapath=netdev
  ! emulated || datapath=system
  spawn "$name" unshare --net --mount --uts sleep infinity
  pid=$(pid_of "$name")
  await 60 "$name" grep -qx sleep "/proc/$pid/comm"
  ip link add "mgmt$n" up master mgmt type veth peer name mgmt netns "$pid"
  ip link add "phys$n" up master fabric type veth peer name phys netns "$pid"
  on "$name" "$self" _boot_host "$n"
  [[ $LAB_L2 != linuxbridge ]] || return 0
  on "$name" ovsdb-tool create /run/openvswitch/conf.db /usr/share/openvswitch/vswitch.ovsschema
  start_ovsdb "$name"
  start_vswitchd "$name"
  on "$name" ovs-vsctl add-br br-phys -- set bridge br-phys datapath_type=$datapath -- add-port br-phys phys \
    -- add-br br-int -- set bridge br-int datapath_type=$datapath
}

boot_host() {
  hostname "host$1"
  mount -t sysfs sysfs /sys
  mount -t tmpfs -o mode=755 tmpfs /run
  mkdir -p /run/openvswitch /run/netns /run/lock
  touch /run/sealed-lab
  mount --make-shared /run
  ip link set lo up
  ip address add "${controller}$1/24" dev mgmt
  ip link set mgmt up
  sysctl -qew net.ipv6.conf.phys.disable_ipv6=1 net.bridge.bridge-nf-call-{iptables,ip6tables,arptables}=0
  ip link set phys up
}

start_ovsdb() {
  spawn_on "$1" ovsdb ovsdb-server /run/openvswitch/conf.db --remote=punix:/run/openvswitch/db.sock \
    --remote=db:Open_vSwitch,Open_vSwitch,manager_options --pidfile
  await 120 ovsdb-server on "$1" ovs-vsctl --no-wait init
  on "$1" chgrp neutron /run/openvswitch/db.sock
  on "$1" chmod g+w /run/openvswitch/db.sock
}

start_vswitchd() {
  spawn_on "$1" vswitchd ovs-vswitchd --pidfile
  await 120 ovs-vswitchd on "$1" ovs-appctl version
}

start_l2_agent() {
  spawn_on "$1" l2 "neutron-$LAB_L2-agent" --config-file "$LAB_DIR/$1/neutron.conf" --config-file "$LAB_DIR/$1/l2_agent.ini"
}

l2_agent_alive() { [[ $(ask_server "agents?host=$1") == *"neutron-$LAB_L2-agent"* ]]; }

# agents HOST stock|netagent|stop|kill
agents() {
  local name=${1:-} dir=$LAB_DIR/${1:-} user=${LAB_STOCK_USER:-neutron} role
  # The stock packet logger writes to /run and to the lab's logs.
  ! offers log || user=${LAB_STOCK_USER:-root}
  case ${2:-} in
    stock)
      [[ -e $dir/as-$user.ini ]] || die "LAB_STOCK_USER is neutron or root, and HOST is one of this lab's"
      for role in l3 dhcp metadata; do
        spawn_on "$name" "$role" setpriv --reuid "$user" --regid "$user" --init-groups env HOME="$dir/state" \
          "neutron-$role-agent" --config-file "$dir/neutron.conf" --config-file "$dir/${role}_agent.ini" \
          --config-file "$dir/as-$user.ini" --config-file "$dir/extra.ini"
      done ;;
    netagent)
      [[ ${NETAGENT:-} == /* && -x $NETAGENT ]] || die "set NETAGENT to the absolute path of the binary"
      spawn_on "$name" netagent "$NETAGENT" --role="${NETAGENT_ROLE:-l3,dhcp,metadata}" \
        --config-file "$dir/neutron.conf" --l3-config-file "$dir/l3_agent.ini" --dhcp-config-file "$dir/dhcp_agent.ini" \
        --metadata-config-file "$dir/metadata_agent.ini" --config-file "$dir/extra.ini" ;;
    stop | kill)
      for role in l3 dhcp metadata netagent; do halt "$name-$role" "$([[ $2 == stop ]] && echo TERM || echo KILL)" & done
      wait ;;
    *) die "agents HOST stock|netagent|stop|kill" ;;
  esac
}
