# shellcheck shell=bash
# Debian roots that hold every program the tests run, so that the machine itself gains no service.

packages=(python3-neutron neutron-common python3-pymysql rabbitmq-server mariadb-server openvswitch-switch
  dnsmasq-base dnsmasq-utils keepalived radvd haproxy conntrackd
  iproute2 iptables nftables conntrack ipset ethtool iputils-ping iputils-arping ndisc6
  busybox bind9-dnsutils tcpdump curl jq openssl procps sudo tini)
strongswan=(strongswan-charon strongswan-starter strongswan-swanctl libstrongswan-standard-plugins libcharon-extra-plugins)
case $LAB_SUITE in
  bookworm) packages+=(isc-dhcp-client kea-dhcp6-server) ;;
  # Package tests and benchmarks run in this root.
  trixie) packages+=(isc-dhcp-client kea-dhcp6-server python3-openstackclient iperf3 kea-dhcp4-server dnsperf promtool prometheus
    systemd dhcpcd-base "${strongswan[@]}" libstrongswan-extra-plugins) ;;
  sid) packages+=(uwsgi-plugin-python3) ;;
esac
! offers fwaas || packages+=(python3-neutron-fwaas libnetfilter-log1)
! offers vpnaas || packages+=(python3-neutron-vpnaas neutron-vpnaas-common "${strongswan[@]}")
! emulated || packages+=(qemu-system-x86 kmod cpio xz-utils openssh-client)

# has_packages ROOT PACKAGE...
has_packages() {
  local states
  # shellcheck disable=SC2016
  states=$(dpkg-query --admindir="$1/var/lib/dpkg" -Wf '${db:Status-Status}\n' "${@:2}" 2>/dev/null) || return
  ! grep -qvx installed <<<"$states"
}

# machine_needs PACKAGE...: under a lock, as several installs may run at once and apt allows one user.
machine_needs() (
  mkdir -p "$cache"
  exec 9>"$cache/machine.lock"
  flock 9
  has_packages / "$@" && return
  apt-get update
  DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -y --no-install-recommends "$@"
)

# A Debian machine's own mirror, or else Debian's default.
mirror() {
  local own
  # shellcheck disable=SC2016
  own=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | grep -m1 '^http' || true)
  echo "${LAB_MIRROR:-${own:-http://deb.debian.org/debian}}"
}

# The root appears under its name only when it is whole.
bootstrap() {
  machine_needs debootstrap gpgv debian-archive-keyring
  rm -rf --one-file-system "$root.new"
  # Every Debian suite has the script of sid, and an older debootstrap may not know the newer names.
  unshare --mount debootstrap --variant=minbase --keyring=/usr/share/keyrings/debian-archive-keyring.gpg \
    "$LAB_SUITE" "$root.new" "$(mirror)" sid
  printf '#!/bin/sh\nexit 101\n' >"$root.new/usr/sbin/policy-rc.d"
  chmod +x "$root.new/usr/sbin/policy-rc.d"
  printf '%s\n' force-unsafe-io 'path-exclude=/usr/share/doc/*' 'path-exclude=/usr/share/locale/*' \
    >"$root.new/etc/dpkg/dpkg.cfg.d/lab"
  mv -T "$root.new" "$root"
}

# A root may hold more than this checkout asks for.
installed() {
  ! emulated || kernel_unpacked || return
  [[ -e $root/etc/sudoers.d/zz-lab ]] && has_packages "$root" "${packages[@]}"
}

# Some packages' scripts need /proc.
in_root() { unshare --pid --fork --mount-proc --root="$root" "$@"; }

# fill_root PACKAGE...
fill_root() {
  export DEBIAN_FRONTEND=noninteractive LC_ALL=C
  [[ -d $root ]] || bootstrap
  cp -L --remove-destination /etc/resolv.conf "$root/etc/resolv.conf"
  # The root installs from the machine's mirror, so it takes the machine's settings for that mirror.
  apt-config dump | sed -n '/^Acquire::Check-/p' >"$root/etc/apt/apt.conf.d/50mirror"
  in_root dpkg --configure -a
  in_root apt-get -o Acquire::Retries=3 update
  in_root apt-get -o Acquire::Retries=3 install -y --no-install-recommends "$@"
}

install_packages() {
  fill_root "${packages[@]}"
  if emulated && ! kernel_unpacked; then unpack_kernel; fi
  in_root apt-get clean
  # For the stock agents' root_helper. This /etc is only ever seen from inside a lab.
  echo 'neutron ALL = (root) NOPASSWD: ALL' >"$root/etc/sudoers.d/zz-lab"
}

# install_once ROOT CHECK VERB: runs the verb, unless the check finds the root whole.
install_once() {
  "$2" && return
  mkdir -p "$cache"
  (
    flock 9
    "$2" && exit
    local log=$cache/install-$1.log
    echo "lab: installing Debian $LAB_SUITE in $cache/$1; log: $log" >&2
    "$self" "$3" </dev/null >"$log" 2>&1 9>&- || { tail -n 30 "$log" >&2; die "the install failed"; }
  ) 9>"$cache/$1.lock"
}

install() { install_once "$LAB_SUITE" installed _install_packages; }

# In a mount namespace of its own: swap the machine's programs for the root's. The checkout, /tmp and /usr/local stay.
use_root() {
  mount --bind /usr/local "$root/usr/local"
  mount --bind "$root/etc" /etc
  mount --rbind "$root/usr" /usr
  mount -t sysfs sysfs /sys
  mount -t tmpfs -o mode=755 tmpfs /run
  mkdir /run/lock
  # oslo.messaging's queue manager counts here, by host name, and every lab has the same names.
  mount -t tmpfs tmpfs /dev/shm
}

# exec_sealed COMMAND...: with the root's programs, and no network but loopback.
exec_sealed() {
  install
  exec unshare --net --mount --uts --ipc --pid --fork --kill-child --mount-proc "$self" _exec_inside "$@"
}

exec_inside() {
  use_root
  hostname localhost
  echo '127.0.0.1 localhost' >/run/hosts
  mount --bind /run/hosts /etc/hosts
  ip link set lo up
  touch /run/sealed-box
  exec env "${no_proxies[@]}" PATH="$system_path" tini -- "$@"
}
