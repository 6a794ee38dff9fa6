#!/bin/bash
# installed.sh PACKAGE.deb, under `lab exec`: the package installs, its unit is valid, and its program does the main
# job with no more than the unit's capabilities.
set -euo pipefail

root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
# The lab's own dpkg leaves documentation out.
dpkg --root="$root" --force-depends --force-script-chrootless --path-include='*' --log=/dev/null --install "$1"
zgrep -q '^\.TH' "$root/usr/share/man/man8/netagent.8.gz"
[[ $("$root/usr/bin/netagent" --version) == "netagent version $(dpkg-deb --field "$1" Version)" ]]
bash -n "$root/usr/share/bash-completion/completions/netagent"
grep -qx KillMode=process "$root/usr/lib/systemd/system/neutron-l3-agent.service.d/netagent.conf"

unit=$root/netagent.service
sed "s|/usr/bin/netagent|$root&|" "$root/usr/lib/systemd/system/netagent.service" >"$unit"
complaints=$(systemd-analyze verify --man=no "$unit" 2>&1)
[[ -z $complaints ]] || { echo "$complaints"; exit 1; }

allowed=$(sed -n 's/^CapabilityBoundingSet=//p' "$unit" | xargs | sed 's/CAP_/+/g; y/ /,/' | tr '[:upper:]' '[:lower:]')
printf '#!/bin/sh\nexec setpriv --bounding-set=-all,%s %s "$@"\n' "$allowed" "$root/usr/bin/netagent" >"$root/bounded"
chmod +x "$root/bounded"
NETAGENT=$root/bounded TOPOLOGY=$root/usr/share/doc/netagent/examples/topology.yaml "$(dirname "$0")/../demo/standalone.sh"
