#!/bin/sh
# The packages run this after an upgrade, with the command that restarts the unit. The guest-services process serves
# on meanwhile. A netagent that works is not traded for one that would not start.
set -e

systemctl --quiet is-active netagent.service || exit 0
if report=$(netagent check 2>&1); then
  exec "$@"
fi
{
  echo "$report" | grep -Ev '^(RESULT|ok|note|warning) '
  echo "netagent: the former version keeps running, because 'netagent check' fails."
  echo "Mend that, and run 'systemctl restart netagent'."
} >&2
