# `make package` runs nfpm in a folder where root/ is filled by `make install`, and packaging/ leads here.
name: netagent
arch: ${GOARCH}
platform: linux
version: ${VERSION}
version_schema: none
section: net
priority: optional
maintainer: ${MAINTAINER}
license: Apache-2.0 AND BSD-2-Clause AND BSD-3-Clause AND MIT
description: |-
  L3, DHCP and metadata agent for OpenStack Neutron
  One program that takes the place of neutron-l3-agent, neutron-dhcp-agent and
  neutron-metadata-agent on a host, and reads their configuration files.
depends: [iptables]
overrides:
  # The default dhcp_driver's programs are recommended. Those of HA routers and VPNs come with services of their own.
  deb:
    recommends: [dnsmasq-base, dnsmasq-utils]
    suggests: [keepalived, conntrackd,
      strongswan-charon, strongswan-starter, strongswan-swanctl, libstrongswan-standard-plugins, libstrongswan-extra-plugins]
    scripts: {postinstall: packaging/deb/postinst, preremove: packaging/deb/prerm, postremove: packaging/deb/postrm}
  rpm:
    recommends: [dnsmasq, dnsmasq-utils]
    suggests: [keepalived, conntrack-tools, strongswan]
    scripts: {preremove: packaging/rpm/preun, postremove: packaging/rpm/postun}
rpm:
  buildhost: localhost
  scripts: {posttrans: packaging/rpm/posttrans}
contents:
  - {src: netagent, dst: /usr/bin/netagent}
  - {src: root/usr/lib/**/*, dst: /usr/lib}
  - {src: root/usr/share/**/*, dst: /usr/share}
  - {src: root/usr/share/doc/netagent/examples/netagent.default, dst: /etc/default/netagent, type: config|noreplace}
  - {src: packaging/restart.sh, dst: /usr/lib/netagent/restart, file_info: {mode: 0755}}
  - {src: packaging/retire.sh, dst: /usr/lib/netagent/retire, file_info: {mode: 0755}}
  - {src: copyright, dst: /usr/share/doc/netagent/copyright, packager: deb, file_info: {mode: 0644}}
  - {src: copyright, dst: /usr/share/doc/netagent/copyright, packager: rpm, type: license, file_info: {mode: 0644}}
  - {src: changelog.gz, dst: /usr/share/doc/netagent/changelog.gz, packager: deb, file_info: {mode: 0644}}
  - {src: packaging/deb/lintian-overrides, dst: /usr/share/lintian/overrides/netagent, packager: deb, file_info: {mode: 0644}}
  # rpm removes only the folders that a package lists.
  - {dst: /usr/lib/netagent, type: dir, packager: rpm}
  - {dst: /usr/share/doc/netagent, type: dir, packager: rpm}
  - {dst: /usr/share/doc/netagent/docs, type: dir, packager: rpm}
  - {dst: /usr/share/doc/netagent/examples, type: dir, packager: rpm}
