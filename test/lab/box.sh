# shellcheck shell=bash
# The box that a lab lives in, and its daemons.

# await SECONDS WHAT COMMAND...
await() {
  local deadline=$((SECONDS + $1)) what=$2
  shift 2
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || die "$what did not come up; see $LAB_DIR/log"
    sleep 0.2
  done
}

pid_of() { cat "$LAB_DIR/pid/$1"; }

# spawn NAME COMMAND...: a daemon that leads a process group, with log/NAME.log and pid/NAME.
spawn() {
  local name=$1
  shift
  [[ ! -e $LAB_DIR/pid/$name || ! -e /proc/$(pid_of "$name") ]] || die "$name is running already"
  setsid "$@" </dev/null >>"$LAB_DIR/log/$name.log" 2>&1 &
  echo $! >"$LAB_DIR/pid/$name"
}

# halt NAME SIGNAL [group]
halt() {
  local pid
  pid=$(pid_of "$1" 2>/dev/null) || return 0
  kill "-$2" -- "${3:+-}$pid" 2>/dev/null || true
  for _ in {1..600}; do [[ -e /proc/$pid ]] || break; sleep 0.05; done
  [[ ! -e /proc/$pid ]] || kill -KILL "$pid"
  rm "$LAB_DIR/pid/$1"
}

sealed() { [[ -e /run/sealed-lab ]]; }

seal() {
  (($$ == 1)) || die "the box has no PID namespace"
  use_root
  hostname controller
  echo "127.0.0.1 localhost controller host1 host2 host3" >"$LAB_DIR/hosts"
  mount --bind "$LAB_DIR/hosts" /etc/hosts
  touch /run/sealed-lab
  exec tini -- sleep infinity
}

boot() {
  local modes=("$@") n
  if uses_ovn; then boot_ovn "$@"; return; fi
  start_management "$controller" 02:00:00:00:00:01
  mend_stock_agents
  write_server_config
  start_brokers
  start_database
  for n in "${!modes[@]}"; do write_host_config $((n + 1)) "${modes[n]}"; done
  await_brokers
  start_server
  ! emulated || return 0
  start_fabric
  for n in "${!modes[@]}"; do start_host $((n + 1)); done
  for n in "${!modes[@]}"; do start_l2_agent "host$((n + 1))"; done
  for n in "${!modes[@]}"; do ! offers metering || start_metering_agent "host$((n + 1))"; done
  for n in "${!modes[@]}"; do await 240 "the L2 agent of host$((n + 1))" l2_agent_alive "host$((n + 1))"; done
}

# The marker tells the lab's process 1 from a stranger that got its id after a reboot.
running() { [[ -s $LAB_DIR/init && -e /proc/$(<"$LAB_DIR/init")/root/run/sealed-lab ]]; }

claim() {
  ! running || die "$LAB_DIR is in use: 'lab down' first"
  [[ ! -e $LAB_DIR || -e $LAB_DIR/settings ]] || die "$LAB_DIR exists and is no lab's folder"
}

up() {
  (($# <= 3)) || die "a lab has at most three hosts"
  claim
  install
  install_ovn
  rm -rf "$LAB_DIR"
  mkdir -p "$LAB_DIR"/{log,pid}
  declare -p "${lasting[@]}" >"$LAB_DIR/settings"
  spawn lab unshare --net --mount --uts --ipc --pid --fork --kill-child --mount-proc "$self" _seal
  await 30 "the box" record_init
  inside "$self" _boot "${@:-legacy}"
  echo "lab: $LAB_SUITE is up after $SECONDS s in $LAB_DIR" >&2
}

record_init() { pgrep -P "$(pid_of lab)" -x tini >"$LAB_DIR/init"; }

down() {
  if running; then
    local init
    init=$(<"$LAB_DIR/init")
    kill -KILL "$init"
    await 60 "the end of the box" test ! -e "/proc/$init"
  fi
  rm -f "$LAB_DIR/init"
}

with() {
  local modes=()
  while (($#)) && [[ $1 != -- ]]; do modes+=("$1"); shift; done
  (($# > 1)) || die "with [MODE...] -- COMMAND..."
  shift
  claim
  trap down EXIT
  up "${modes[@]}"
  if emulated; then inside "$self" _emulate "$@"; else inside "$@"; fi
}

inside() {
  if sealed; then "$@"; return; fi
  running || die "no lab is up in $LAB_DIR"
  nsenter -t "$(<"$LAB_DIR/init")" -n -m -p -u -i env -C "$PWD" "${no_proxies[@]}" \
    OS_AUTH_TYPE=none OS_ENDPOINT="http://$controller:9696" "$@"
}

service() {
  case "$*" in
    broker*) broker_service "$@" ;;
    "server stop") stop_server ;;
    "server start") start_server ;;
    host?-ovsdb\ stop | host?-vswitchd\ stop | host?-l2\ stop | host?-metering\ stop) halt "$1" TERM ;;
    host?-ovsdb\ start) start_ovsdb "${1%-*}" ;;
    host?-vswitchd\ start) start_vswitchd "${1%-*}" ;;
    host?-l2\ start) start_l2_agent "${1%-*}" ;;
    host?-metering\ start) start_metering_agent "${1%-*}" ;;
    host?-ovn-controller\ stop | host?-ovn-metadata\ stop) halt "$1" TERM ;;
    host?-ovn-controller\ start) start_ovn_controller "${1%%-*}" ;;
    host?-ovn-metadata\ start) start_ovn_metadata_agent "${1%%-*}" ;;
    *) die "service broker|brokerN|server|HOST-ovsdb|HOST-vswitchd|HOST-l2|HOST-metering|HOST-ovn-controller|HOST-ovn-metadata stop|start" ;;
  esac
}
