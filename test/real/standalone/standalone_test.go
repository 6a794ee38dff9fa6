//go:build e2e

// Package standalone boots a guest with Debian's own cloud-init, on a box that has one address and no Neutron.
package standalone

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"netagent/internal/nettest"
)

func TestMain(m *testing.M) { nettest.Main(m) }

const (
	box         = nettest.Place("")
	guestMAC    = "52:54:00:12:34:56"
	hostAddress = "192.0.2.10"
	// bootTimeout is for an emulated machine that shares its core.
	bootTimeout = 10 * time.Minute
)

const topology = `
networks:
  - {name: public, router:external: true, uplink: eth0}
  - {name: private, bridge: vmbr1}
subnets:
  - {name: private, network: private, cidr: 10.0.0.0/24}
ports:
  - name: web
    network: private
    mac_address: "` + guestMAC + `"
    fixed_ips: [{ip_address: 10.0.0.10}]
    ssh_authorized_keys: [%q]
    user_data: |
      #cloud-config
      resize_rootfs: false # it is no disk
      write_files: [{path: /etc/greeting, content: from the user data}]
routers:
  - name: router
    interfaces: [{subnet: private}]
    external_gateway_info:
      network: public
      port_forwardings: [{external_port: 2222, internal_port_id: web, internal_port: 22}]
`

// newLAN gives the box a NIC behind a firewall like Docker's. The other machine there is its name server, and a web server.
func newLAN(t *testing.T, folder string) nettest.Place {
	lan := nettest.NewPlace(t)
	box.Sh(t, `ip link add eth0 up type veth peer name eth0 netns %s; ip address add %s/24 dev eth0
		iptables -P FORWARD DROP; ip link add vmbr1 up type bridge
		echo nameserver 192.0.2.1 >/run/resolv.conf; mount --bind /run/resolv.conf /etc/resolv.conf`, lan, hostAddress)
	lan.Sh(t, "ip link set eth0 up; ip address add 192.0.2.1/24 dev eth0; ip address add 198.51.100.1/32 dev lo")
	box.Sh(t, `ip route add default via 192.0.2.1; cd %s; mkdir cgi-bin
		printf '#!/bin/sh\necho; echo "you are $REMOTE_ADDR"\n' >cgi-bin/who; chmod +x cgi-bin/who`, folder)
	lan.Start(t, "exec busybox httpd -f -p 198.51.100.1:80 -h %s", folder)
	lan.Start(t, "exec dnsmasq -d -C /dev/null --no-resolv --no-hosts --local=/#/ --host-record=www.example.org,198.51.100.1")
	return lan
}

func TestACloudImageIsReachedThroughAForwardedPort(t *testing.T) {
	binary, lab := os.Getenv("NETAGENT"), os.Getenv("LAB")
	if binary == "" || lab == "" {
		t.Fatal("NETAGENT and LAB must be set: run `make real-standalone`")
	}
	folder := t.TempDir()
	t.Cleanup(func() {
		for _, name := range []string{"netagent.log", "qemu.log", "console.log"} {
			if text, _ := os.ReadFile(filepath.Join(folder, name)); t.Failed() {
				t.Logf("%s:\n%s", name, text)
			}
		}
	})
	lan := newLAN(t, folder)
	key := box.Sh(t, "ssh-keygen -q -t ed25519 -N '' -f %[1]s/key; cat %[1]s/key.pub", folder)
	if err := os.WriteFile(filepath.Join(folder, "topology.yaml"), fmt.Appendf(nil, topology, key), 0o600); err != nil {
		t.Fatal(err)
	}
	box.Start(t, "cd %s; exec %s --topology topology.yaml --state-path /run/state 2>netagent.log", folder, binary)
	nettest.Eventually(t, "netagent is ready", func() bool { _, err := box.Try("%s status", binary); return err == nil })

	began := time.Now()
	box.Start(t, "exec %s boot-guest vmbr1 %s %s 2>%[3]s/qemu.log", lab, guestMAC, folder)
	ssh := func(command string) (string, error) {
		const options = "-F /dev/null -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=error -o ConnectTimeout=60"
		return lan.Try("timeout 120 ssh %s -i %s/key -p 2222 debian@%s '%s'", options, folder, hostAddress, command)
	}
	for output, err := ssh("true"); err != nil; output, err = ssh("true") {
		if time.Since(began) > bootTimeout {
			t.Fatalf("no login: %s", output)
		}
		time.Sleep(2 * time.Second)
	}
	t.Logf("logged in %.0f s after the boot began", time.Since(began).Seconds())

	for command, want := range map[string]string{
		"ip -4 -o address show scope global dynamic":  "inet 10.0.0.10/24",
		"hostname; echo .":                            "web\n.",
		"cat /etc/greeting":                           "from the user data",
		"cat /run/cloud-init/cloud-id":                "openstack",
		"echo $SSH_CONNECTION":                        "192.0.2.1 ",
		"curl -sS http://www.example.org/cgi-bin/who": "you are " + hostAddress,
	} {
		if output, err := ssh(command); err != nil || !strings.Contains(output, want) {
			t.Errorf("%s: %v, printed %q, want %q", command, err, output, want)
		}
	}
	if output, err := ssh("sudo cloud-init status --wait --long"); err != nil {
		t.Errorf("cloud-init has a complaint: %v\n%s", err, output)
	}
	if taken := box.Sh(t, "ip -o address show vmbr1"); taken != "" {
		t.Errorf("the host has on the guest's bridge: %s", taken)
	}
	box.Sh(t, "%s status", binary)
}
