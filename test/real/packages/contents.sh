#!/bin/bash
# contents.sh FOLDER VERSION, under `lab exec`: lintian and rpm accept the packages of both architectures, each holds
# a program of its own version and architecture, and the arm64 one works under qemu-user.
set -euo pipefail

folder=$(realpath "$1")
version=$2
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
chmod 755 "$scratch"

expect() { [[ $2 == "$3" ]] || { printf '%s: got "%s", want "%s"\n' "$@" >&2; exit 1; }; }

# The maintainer has no address unless MAINTAINER gives one.
lintian --allow-root --fail-on error,warning --suppress-tags malformed-contact,bogus-mail-host-in-debian-changelog \
  "$folder"/netagent_*.deb

for names in amd64:x86_64 arm64:aarch64; do
  architecture=${names%:*} machine=${names#*:}
  deb=$folder/netagent_${version}_$architecture.deb
  rpm=$folder/netagent-$version-1.$machine.rpm
  dpkg-deb --extract "$deb" "$scratch/$architecture"
  rpm --root "$scratch/$machine" --install --nodeps --ignorearch --noscripts "$rpm"
  cmp "$scratch"/{"$architecture","$machine"}/usr/bin/netagent
  expect "$deb" "$(dpkg-deb --field "$deb" Recommends)" "dnsmasq-base, dnsmasq-utils"
  expect "$rpm" "$(rpm -qp --qf '%{VERSION} %{ARCH}[ %{RECOMMENDNAME}]' "$rpm")" "$version $machine dnsmasq dnsmasq-utils"
  rpm -qp --changelog "$rpm" | grep -F "$version" >/dev/null
  grep -q '^github.com/vishvananda/netlink ' "$scratch/$machine$(rpm -qp --licensefiles "$rpm")"
  expect "$architecture" "$("qemu-$machine" "$scratch/$architecture/usr/bin/netagent" --version)" "netagent version $version"
  rpm --root "$scratch/$machine" --erase --nodeps --noscripts netagent
  expect "what rpm leaves" "$(find "$scratch/$machine" -name '*netagent*')" ""
done

# Both make the same IDs, MACs and addresses of a topology. qemu-user lacks some of what the kernel's checks need.
wiring() {
  { "$@" check --json --topology "$scratch/amd64/usr/share/doc/netagent/examples/topology.yaml" || true; } |
    jq --exit-status 'map(select(.kind == "network" or .kind == "port")) | select(length > 0)'
}
native=$(wiring "$scratch/amd64/usr/bin/netagent")
expect "arm64's wiring" "$(wiring qemu-aarch64 "$scratch/arm64/usr/bin/netagent")" "$native"
echo "the packages of $version are in order"
