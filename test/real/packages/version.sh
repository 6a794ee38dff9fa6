#!/bin/bash
# In a clone, `go install` gives the program the version that its packages would have, and later versions sort higher.
set -euo pipefail

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git clone --quiet --no-tags . "$scratch/clone"
cd "$scratch/clone"
# That of the first release's package, which counted commits.
previous=0.0.9999

agree() {
  local packaged said
  GOBIN=$scratch go install -buildvcs=true -ldflags '-s -w' ./cmd/netagent
  packaged=$(packaging/version.sh)
  said=$("$scratch/netagent" --version)
  [[ $said == "netagent version $packaged" ]] || { echo "the package is $packaged, but: $said"; exit 1; }
  dpkg --compare-versions "$previous" lt "$packaged" || { echo "$packaged does not follow $previous"; exit 1; }
  previous=$packaged
  echo "$said"
}

agree
git tag v1.2.3-rc.1 HEAD^
agree
git tag v1.2.3 HEAD^
agree
git tag v1.3.0
agree
touch uncommitted
agree
