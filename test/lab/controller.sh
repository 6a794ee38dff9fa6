# shellcheck shell=bash
# The controller: database, neutron-server, and the switches between the hosts.

# The migrated schema is cached: the migrations take half a minute.
start_database() {
  local schema fresh
  schema=$cache/schema-$LAB_SUITE$(service_schemas).sql
  mkdir -p /run/mysqld
  ln -s mysqld /run/mariadbd # where sid's clients look
  mariadb-install-db --no-defaults --user=root --datadir=/run/mysqld/data --tmpdir=/run/mysqld --skip-test-db \
    >"$LAB_DIR/log/mariadb.log" 2>&1
  # Snapshot isolation, the default since MariaDB 11.6, fails Neutron's concurrent scheduling.
  spawn mariadb mariadbd --no-defaults --user=root --datadir=/run/mysqld/data --tmpdir=/run/mysqld \
    --socket=/run/mysqld/mysqld.sock --skip-networking --skip-grant-tables --innodb-flush-log-at-trx-commit=0 \
    --loose-innodb-snapshot-isolation=OFF
  await 120 MariaDB mariadb -e 'create database neutron character set utf8'
  if [[ -s $schema ]]; then
    mariadb neutron <"$schema"
  else
    neutron-db-manage --config-file "$LAB_DIR/controller/server.ini" upgrade heads >"$LAB_DIR/log/migrate.log" 2>&1
    fresh=$(mktemp "$schema.XXXXXX")
    mariadb-dump neutron >"$fresh"
    mv "$fresh" "$schema"
  fi
}

ask_server() { curl -fsS "http://$controller:9696/v2.0/$1"; }

# Newer releases split the server into an API under uwsgi and two daemons.
start_server() {
  local config=(--config-file "$LAB_DIR/controller/neutron.conf" --config-file "$LAB_DIR/controller/server.ini") daemon
  if command -v neutron-server >/dev/null; then
    spawn neutron-server neutron-server "${config[@]}"
  else
    # The API fills in the VLAN range unless a file in TMPDIR says that another worker has. /run is this lab's own.
    spawn neutron-server env TMPDIR=/run uwsgi_python3 --http-socket "$controller:9696" --threads 8 --need-app \
      --module neutron.wsgi.api:application --pyargv "${config[*]}" --add-header 'Connection: close'
    for daemon in neutron-rpc-server neutron-periodic-workers; do spawn $daemon $daemon "${config[@]}"; done
  fi
  await 240 neutron-server ask_server networks
}

stop_server() {
  local daemon
  for daemon in neutron-server neutron-rpc-server neutron-periodic-workers; do halt $daemon KILL group; done
}

# start_management ADDRESS MAC
start_management() {
  ip link set lo up
  ip link add mgmt up type bridge mcast_snooping 0
  # A bridge would otherwise change its address as hosts join.
  ip link set mgmt address "$2"
  ip address add "$1/24" dev mgmt
  sysctl -qew net.bridge.bridge-nf-call-{iptables,ip6tables,arptables}=0
}

# The fabric is the physical switch: VLANs for tenants, untagged for the external network.
start_fabric() {
  ip link add fabric up type bridge mcast_snooping 0
  sysctl -qew net.ipv6.conf.fabric.disable_ipv6=1
  ip netns add outside
  ip link add outside up master fabric type veth peer name eth0 netns outside
  emulated || ip netns exec outside ethtool -K eth0 tx off >/dev/null
  ip -n outside address add 203.0.113.1/24 dev eth0
  ip -n outside address add 2001:db8:ffff::1/64 dev eth0 nodad
  ip -n outside link set lo up
  ip -n outside link set eth0 up
}
