#!/bin/bash
# Prints the version of the checkout: what `go install` would give the program (cmd/netagent/version.go).
set -euo pipefail

commit=$(TZ=UTC git log -1 --no-show-signature --abbrev=12 --date=format-local:%Y%m%d%H%M%S --format=%cd.%h 2>/dev/null) ||
  { echo 0.0.0+unknown; exit; }
# Go heeds only these tags, in a module whose name has no /v2.
highest_tag() {
  git tag "$@" | sed -nE 's/^v([01]\.[0-9]+\.[0-9]+(-[0-9A-Za-z.-]+)?)$/\1/p' | sed 's/-/~/; s/-/./g' | sort -V | tail -n 1
}
here=$(highest_tag --points-at HEAD)
before=$(highest_tag --merged HEAD)
changes=$(git status --porcelain)

if [[ -n $here ]]; then
  version=$here
elif [[ -z $before ]]; then
  version=0.0.$commit
elif [[ $before == *~* ]]; then
  version=$before.0.$commit
else
  version=${before%.*}.$((${before##*.} + 1))~0.$commit
fi
echo "$version${changes:++dirty}"
