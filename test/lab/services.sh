# shellcheck shell=bash
# LAB_SERVICES: Neutron's optional services, in the server and on every host.

offers() { [[ ,$LAB_SERVICES, == *,$1,* ]]; }

check_services() {
  local name
  for name in ${LAB_SERVICES//,/ }; do
    case $name:$LAB_SUITE in
      fwaas:sid | log:sid | vpnaas:sid | vpnaas:trixie | metering:*) ;;
      *) die "no lab has the service $name on $LAB_SUITE: sid has fwaas, log, vpnaas and metering; trixie has the last two" ;;
    esac
  done
  ! offers metering || [[ $LAB_DATAPATH == userspace ]] || die "the service metering needs LAB_DATAPATH=userspace"
  ! offers log || offers fwaas || die "the service log is the firewall's, and needs fwaas"
}

# for_services SERVICE=TEXT...: prints the texts of the services that the lab has, in a row.
for_services() {
  local pair
  for pair; do ! offers "${pair%%=*}" || printf %s "${pair#*=}"; done
}

service_plugins() { for_services fwaas=,firewall_v2 log=,log vpnaas=,vpnaas metering=,metering; }
service_extensions() { for_services fwaas=,fwaas_v2 log=,fwaas_v2_log vpnaas=,vpnaas; }
# These two have tables of their own.
service_schemas() { for_services fwaas=-fwaas vpnaas=-vpnaas; }

service_providers() {
  local fwaas=neutron_fwaas.services.firewall.service_drivers vpnaas=neutron_vpnaas.services.vpn.service_drivers
  ! offers fwaas || echo "service_provider = FIREWALL_V2:fwaas_db:$fwaas.agents.agents.FirewallAgentDriver:default"
  ! offers vpnaas || echo "service_provider = VPN:strongswan:$vpnaas.ipsec.IPsecVPNDriver:default"
}

# write_services_config HOST
write_services_config() {
  local name
  for name in ${LAB_SERVICES//,/ }; do "write_${name}_config" "$1"; done
}

write_fwaas_config() {
  cat >>"$LAB_DIR/$1/l3_agent.ini" <<CONF

[fwaas]
enabled = true
driver = iptables_v2
CONF
}

write_log_config() {
  cat >>"$LAB_DIR/$1/l3_agent.ini" <<CONF

[network_log]
local_output_log_base = $LAB_DIR/log/$1-packets.log
CONF
}

write_metering_config() {
  cat >"$LAB_DIR/$1/metering_agent.ini" <<CONF
[DEFAULT]
interface_driver = $LAB_L2
driver = iptables
measure_interval = 2
report_interval = 2

[oslo_messaging_notifications]
driver = log

[ovs]
ovsdb_connection = unix:/run/openvswitch/db.sock
CONF
}

write_vpnaas_config() {
  local area=$LAB_DIR/$1/strongswan.d
  cat >>"$LAB_DIR/$1/l3_agent.ini" <<CONF

[vpnagent]
vpn_device_driver = neutron_vpnaas.services.vpn.device_drivers.strongswan_ipsec.StrongSwanDriver

[strongswan]
default_config_area = $area
CONF
  cp -r /etc/strongswan.d "$area"
  cat >"$area/lab-log.conf" <<CONF
charon {
  filelog {
    lab {
      path = $LAB_DIR/log/$1-charon.log
      flush_line = yes
      time_format = %T
    }
  }
}
CONF
  emulated || use_userspace_esp "$1"
}

# The machine's kernel may lack ESP, so charon does it on the TUN device ipsec0. A packet that the kernel decrypts keeps
# the scope mark that it got at the gateway; one from that device must be given it.
use_userspace_esp() {
  local area=$LAB_DIR/$1/strongswan.d rules=$LAB_DIR/$1/ipsec0.nft
  sed -i 's/load = no/load = yes/' "$area/charon/kernel-libipsec.conf"
  cat >"$rules" <<'CONF'
table inet lab {
  chain scope {
    type filter hook prerouting priority mangle + 1
    iifname "ipsec0" meta mark set 0x4000000
  }
}
CONF
  cat >"$area/lab-scope.conf" <<CONF
charon {
  start-scripts {
    scope = /usr/sbin/nft -f $rules
  }
}
CONF
}

# mend MODULE SED-SCRIPT: this lab alone sees an edited copy of a stock agent's file.
mend() {
  local file=/usr/lib/python3/dist-packages/$1 copy=$LAB_DIR/mended/${1##*/}
  mkdir -p "${copy%/*}"
  sed "$2" "$file" >"$copy"
  mount --bind "$copy" "$file"
  # Other labs share the root, and must not find the copy's byte code there.
  [[ ! -d ${file%/*}/__pycache__ ]] || mount -t tmpfs tmpfs "${file%/*}/__pycache__"
}

# Before the hosts start, as they copy the mounts.
mend_stock_agents() {
  # Neutron 29's metering agent never starts the loop that reads its counters.
  if offers metering && [[ $LAB_SUITE == sid ]]; then
    mend neutron/services/metering/agents/metering_agent.py '/self.state_rpc = agent_rpc/i\        super().init_host()'
  fi
  # The packet logger has to fork, which Python 3.14 no longer does unasked.
  ! offers log || mend neutron_fwaas/privileged/netfilter_log/libnetfilter_log.py \
    's/multiprocessing.Process(/multiprocessing.get_context("fork").Process(/'
  # The VPN's own wrapper works only under rootwrap, and takes seconds a call.
  ! offers vpnaas || mount --bind "$parts/vpn-netns-wrapper" /usr/bin/neutron-vpn-netns-wrapper
}

# start_metering_agent HOST: it reports to log/HOST-metering.log.
start_metering_agent() {
  spawn_on "$1" metering neutron-metering-agent --config-file "$LAB_DIR/$1/neutron.conf" \
    --config-file "$LAB_DIR/$1/metering_agent.ini"
}
