#!/bin/sh
# The packages run this before their removal. A running netagent hands the host to the stock agents, if it has any.
# Their units run `netagent release`, which must be over before the program goes.
netagent unit hand-back --wait --role=l3,dhcp,metadata
systemctl disable --now netagent.service
netagent release
