# `make package` fills dist/root by `make install`. There are no scripts: installing starts and stops nothing.
name: netagent
arch: ${GOARCH}
platform: linux
version: ${PACKAGE_VERSION}
version_schema: none
section: net
priority: optional
maintainer: The netagent maintainers
license: Apache-2.0
description: |-
  L3, DHCP and metadata agent for OpenStack Neutron
  One program that takes the place of neutron-l3-agent, neutron-dhcp-agent and
  neutron-metadata-agent on a host, and reads their configuration files.
depends: [iptables]
overrides:
  deb:
    suggests: [dnsmasq-base, dnsmasq-utils, keepalived, conntrackd]
  rpm:
    suggests: [dnsmasq, dnsmasq-utils, keepalived, conntrack-tools]
contents:
  - {src: dist/root/usr/bin/netagent, dst: /usr/bin/netagent}
  - {src: dist/root/usr/lib/systemd/system/netagent.service, dst: /usr/lib/systemd/system/netagent.service}
  - {src: etc/stock-agent.dropin, dst: /usr/lib/systemd/system/neutron-l3-agent.service.d/netagent.conf}
  - {src: etc/stock-agent.dropin, dst: /usr/lib/systemd/system/neutron-dhcp-agent.service.d/netagent.conf}
  - {src: dist/root/usr/lib/sysctl.d/60-netagent.conf, dst: /usr/lib/sysctl.d/60-netagent.conf}
  - {src: dist/root/usr/share/**/*, dst: /usr/share}
  - {src: etc/netagent.default, dst: /etc/default/netagent, type: config|noreplace}
