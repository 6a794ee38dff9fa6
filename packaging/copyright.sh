#!/bin/bash
# Prints the packages' copyright file: netagent's licence, and those of all that is linked into it.
set -euo pipefail
shopt -s nullglob nocaseglob

apache() {
  echo "Licensed under the Apache License, Version 2.0. Its text is in the file LICENSE"
  echo "beside this one, and on Debian in /usr/share/common-licenses/Apache-2.0."
}

# section TITLE FOLDER
section() {
  local files=("$2"/{licen[sc]e,copying}*) file
  ((${#files[@]})) || { echo "$0: $1 has no licence file" >&2; exit 1; }
  printf '\n%s\n%s\n' "$1" "${1//?/=}"
  for file in "${files[@]}" "$2"/{notice,patents}*; do
    echo
    if grep -q '^ *Apache License$' <(head -n 5 "$file"); then
      apache
    else
      # psx offers the GPL as a second choice, which is not taken.
      sed '/^GPL v2.0:$/,$d' "$file"
    fi
  done
}

echo "netagent"
echo "Copyright $(date -u -d "@$SOURCE_DATE_EPOCH" +%Y) The netagent maintainers"
echo
apache
echo
echo "The program is linked statically with the following works of others."
section "Go's runtime and standard library $(go env GOVERSION)" "$(go env GOROOT)"
go list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Version}} {{.Dir}}{{end}}{{end}}' ./cmd/netagent | sort -u |
  while read -r module version folder; do section "$module $version" "$folder"; done
