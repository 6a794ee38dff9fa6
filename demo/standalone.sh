#!/bin/bash
# Runs the sample topology, two guests and an outside in namespaces of their own, which have no route out and
# vanish at the end. NETAGENT and TOPOLOGY choose another program or copy of the sample.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
export NETAGENT=${NETAGENT:-$here/../bin/netagent} TOPOLOGY=${TOPOLOGY:-$here/../etc/topology.yaml}
export PATH=$PATH:/usr/sbin:/sbin
((EUID == 0)) || exec sudo --preserve-env=NETAGENT,TOPOLOGY "$here/standalone.sh"
# shellcheck source=demo/show.sh
. "$here/show.sh"

if [[ ${1:-} != --sealed ]]; then
  if ! hash ip iptables-restore busybox 2>/dev/null; then
    hash apt-get 2>/dev/null || die "install iproute2, iptables and busybox first"
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends iproute2 iptables busybox
  fi
  exec unshare --net --mount --pid --fork --kill-child --mount-proc "$here/standalone.sh" --sealed
fi
(($$ == 1)) || die "--sealed is not for use by hand"

mount -t tmpfs tmpfs /run
scratch=/run/demo
mkdir $scratch
cd $scratch
trap '(($? == 0)) || cat log >&2' EXIT

at() { ip netns exec "$@"; }
netagent() { "$NETAGENT" "$@"; }
# One that has ended has no command line, even before it is reaped.
guests_process_runs() { grep -qszx 'guest-service[s]' /proc/[0-9]*/cmdline; }

# plug PLACE BRIDGE MAC
plug() {
  await "the bridge $2" ip link show "$2"
  ip netns add "$1"
  ip link add "to-$1" up master "$2" type veth peer name eth0 address "$3" netns "$1"
  ip -n "$1" link set eth0 up
}

heading "netagent --topology $TOPOLOGY"
"$NETAGENT" --topology "$TOPOLOGY" --state-path "$scratch/state" 2>"$scratch/log" &
daemon=$!
plug outside brq00000001-00 02:00:00:00:00:01
ip -n outside address add 203.0.113.1/24 dev eth0
plug web brq00000002-00 fa:16:3e:00:00:10
plug db brq00000002-00 fa:16:3e:00:00:20
show openstacklocal

heading "netagent stops, and guests are still served"
kill $daemon
wait $daemon
boot web 10.0.0.10
guests_process_runs || die "no guest-services process is to be seen"

heading "netagent cleanup"
expect qrouter- netagent cleanup --topology "$TOPOLOGY" --state-path "$scratch/state"
! guests_process_runs || die "the guest-services process is left"
echo
echo "All of it worked, in $SECONDS s. Nothing is left on this machine."
