#!/bin/sh
# The packages run this before their removal. A running netagent hands the host to the stock agents, if it has any.
netagent unit hand-back --role=l3,dhcp,metadata
systemctl disable --now netagent.service
netagent release
