#!/bin/bash
# changelog.sh deb|rpm: prints the package's changelog, as Debian or as nfpm wants it. CHANGELOG.md has the details.
set -euo pipefail

note="/usr/share/doc/netagent/CHANGELOG.md lists the changes."
# Debian's format needs the brackets even with no address.
[[ $MAINTAINER == *\> ]] || MAINTAINER+=" <>"
case $1 in
  deb) printf 'netagent (%s) unstable; urgency=medium\n\n  * %s\n\n -- %s  %s\n' \
    "$VERSION" "$note" "$MAINTAINER" "$(date -uR -d "@$SOURCE_DATE_EPOCH")" ;;
  rpm) printf -- '- {semver: "%s", packager: "%s", date: %s, changes: [{note: "%s"}]}\n' \
    "$VERSION" "$MAINTAINER" "$(date -u -d "@$SOURCE_DATE_EPOCH" +%FT%TZ)" "$note" ;;
esac
