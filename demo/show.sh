# shellcheck shell=bash
# What both demos show, given the namespaces web, db and outside. Each step checks its result.

heading() { printf '\n== %s\n' "$*"; }

die() { echo "demo: $*" >&2; exit 1; }

# await WHAT COMMAND...
await() {
  local what=$1 deadline=$((SECONDS + ${PATIENCE:-30}))
  shift
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || die "$what did not happen"
    sleep 0.1
  done
}

# expect TEXT COMMAND...: waits until the command prints the text, and shows what it printed.
expect() {
  local text=$1
  shift
  # shellcheck disable=SC2317
  prints() { printed=$("$@" 2>&1) && [[ $printed == *"$text"* ]]; }
  await "'$text' from: $*" prints "$@"
  grep -v '^$' <<<"$printed" | sed 's/^/   /'
}

# boot GUEST ADDRESS: a real DHCP client configures eth0.
boot() {
  cat >"$scratch/udhcpc.sh" <<'SCRIPT'
#!/bin/sh
[ "$1" = bound ] || exit 0
ip address replace "$ip/$mask" dev eth0
ip route replace default via "$router"
echo "$dns" >"${0%/*}/dns"
echo "$hostname.$domain has $ip/$mask, router $router, DNS $dns, MTU $mtu"
SCRIPT
  chmod +x "$scratch/udhcpc.sh"
  expect "has $2/" at "$1" sh -c "busybox udhcpc -i eth0 -f -n -q -T1 -t2 -O mtu -s $scratch/udhcpc.sh 2>/dev/null"
}

# serve PLACE: a web server that tells each client where it came from.
serve() {
  mkdir -p "$scratch/$1/cgi-bin"
  # shellcheck disable=SC2016
  printf '#!/bin/sh\necho; echo "%s sees a request from $REMOTE_ADDR"\n' "$1" >"$scratch/$1/cgi-bin/index.cgi"
  chmod +x "$scratch/$1/cgi-bin/index.cgi"
  at "$1" busybox httpd -p 0.0.0.0:80 -h "$scratch/$1"
}

fetch() { at "$1" timeout 2 busybox wget -Y off -qO- "http://$2/cgi-bin/index.cgi"; }

# show DOMAIN: needs at(), which runs a command in a place, and netagent().
show() {
  serve outside
  serve web
  heading "Two guests take leases"
  boot web 10.0.0.10
  boot db 10.0.0.20
  heading "web looks up db"
  expect 10.0.0.20 at web busybox nslookup -type=a "db.$1" "$(<"$scratch/dns")"
  heading "db reaches the outside from the router's address"
  expect "from 203.0.113.2" fetch db 203.0.113.1
  heading "web has the floating IP 203.0.113.10, in both directions"
  expect "from 203.0.113.10" fetch web 203.0.113.1
  expect "web sees a request from 203.0.113.1" fetch outside 203.0.113.10
  heading "netagent status"
  expect router netagent status
}
