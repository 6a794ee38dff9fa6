#!/bin/bash
# Builds the same cloud as standalone.sh through real Neutron, in the sealed lab, and then opens a shell in there.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
lab=$here/../test/lab/lab
export NETAGENT=${NETAGENT:-$here/../bin/netagent} LAB_DIR=${LAB_DIR:-/tmp/netagent-lab-demo} LAB_SUITE=trixie
[[ -e /run/sealed-lab ]] || exec "$lab" with -- "$here/neutron.sh"
# shellcheck source=demo/show.sh
. "$here/show.sh"
PATIENCE=120
scratch=$LAB_DIR/demo
mkdir -p "$scratch"

on_host() { "$lab" on host1 "$@"; }
netagent() { on_host "$NETAGENT" "$@"; }
at() { if [[ $1 == outside ]]; then ip netns exec "$@"; else on_host ip netns exec "$@"; fi; }

# create COLLECTION FIELDS prints the new id. It asks the API itself, because the client takes seconds to start.
create() {
  curl -fsS -H 'Content-Type: application/json' "$OS_ENDPOINT/v2.0/$1s" \
    -d "$(jq -n "{$1: {project_id: \"demo\", $2}}")" | jq -r ".$1.id"
}

# plug GUEST PORT MAC wires a guest as Nova would.
plug() {
  on_host ip netns add "$1"
  on_host ip link add "to-$1" up type veth peer name eth0 address "$3" netns "$1"
  at "$1" ethtool -K eth0 tx off >/dev/null
  at "$1" ip link set eth0 up
  on_host ovs-vsctl add-port br-int "to-$1" tag=4095 -- set interface "to-$1" \
    "external_ids:iface-id=$2" "external_ids:attached-mac=$3"
}

guest() {
  local port
  port=$(create port "name: \"$1\", dns_name: \"$1\", network_id: \"$private\", mac_address: \"$3\", device_owner: \"compute:nova\",
    device_id: \"$1\", \"binding:host_id\": \"host1\", fixed_ips: [{ip_address: \"$2\"}]")
  plug "$1" "$port" "$3"
  echo "$port"
}

heading "netagent --role=l3,dhcp,metadata"
printf '[DEFAULT]\ndhcp_driver = native\n' >"$LAB_DIR/host1/extra.ini"
"$lab" agents host1 netagent
await "netagent's first sync" netagent status

heading "Neutron gets two networks, a router, two ports and a floating IP"
public=$(create network 'name: "public", "router:external": true, "provider:network_type": "flat", "provider:physical_network": "physnet"')
create subnet "network_id: \"$public\", cidr: \"203.0.113.0/24\", ip_version: 4, enable_dhcp: false" >/dev/null
private=$(create network 'name: "private"')
subnet=$(create subnet "network_id: \"$private\", cidr: \"10.0.0.0/24\", ip_version: 4,
  allocation_pools: [{start: \"10.0.0.100\", end: \"10.0.0.254\"}]")
router=$(create router "name: \"router\",
  external_gateway_info: {network_id: \"$public\", external_fixed_ips: [{ip_address: \"203.0.113.2\"}]}")
curl -fsS -X PUT "$OS_ENDPOINT/v2.0/routers/$router/add_router_interface" -H 'Content-Type: application/json' \
  -d "{\"subnet_id\": \"$subnet\"}" >/dev/null
web=$(guest web 10.0.0.10 fa:16:3e:00:00:10)
guest db 10.0.0.20 fa:16:3e:00:00:20 >/dev/null
create floatingip "floating_network_id: \"$public\", floating_ip_address: \"203.0.113.10\", port_id: \"$web\"" >/dev/null
show lab.test

heading "openstack network agent list"
expect "L3 agent" openstack network agent list
[[ -t 0 ]] || exit 0
cat <<TEXT

This shell is inside the lab, which ends when you leave it. Try:
   openstack router list
   netagent explain 10.0.0.10
   at web ping -c3 203.0.113.1
TEXT
{ declare -p lab NETAGENT; declare -f on_host netagent at; echo "PS1='lab \\$ '"; } >"$scratch/bashrc"
bash --rcfile "$scratch/bashrc" || true
