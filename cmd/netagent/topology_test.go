package main

import (
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"testing"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
)

const (
	dbMAC, dbAddress = "fa:16:3e:00:00:20", "10.0.0.20"
	publicKey        = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIMadeUpForATestAndOfNoUseAnywhere me@desk"
	webLogin         = "dns_name: web\n    ssh_authorized_keys: [" + publicKey + "]\n    user_data: |\n      #cloud-config\n      password: hush-hush\n"
	userDataPath     = "/openstack/latest/user_data"
)

// fetch returns the body and the status that a machine gets from netagent's own metadata listener.
func fetch(machine nettest.Place, path string) string {
	answer, _ := machine.Try("curl -s -m 5 -w ' %%{http_code}' http://169.254.169.254%s", path)
	return answer
}

func awaitMetadata(t *testing.T, machine nettest.Place, path string, parts ...string) {
	t.Helper()
	nettest.Eventually(t, fmt.Sprintf("%s has %q", path, parts), func() bool { return containsAll(fetch(machine, path), parts...) })
}

func TestAGuestGetsItsOwnMetadataWithNoNova(t *testing.T) {
	c := newCloud(t)
	c.boot(t)
	awaitMetadata(t, c.web, "/openstack/latest/meta_data.json", `"hostname":"web.openstacklocal"`, " 200")
	c.edit(t, "dns_name: web\n", webLogin)
	awaitMetadata(t, c.web, userDataPath, "#cloud-config\npassword: hush-hush\n 200")
	awaitMetadata(t, c.web, "/openstack/2018-08-27/meta_data.json", publicKey)
	awaitMetadata(t, c.web, "/2009-04-04/meta-data/public-keys/0/openssh-key", publicKey)

	db := plug(t, privateBridge, dbMAC)
	nettest.Eventually(t, "db has its lease", func() bool { return lease(t, db) == dbAddress })
	awaitMetadata(t, db, userDataPath, " 404")

	t.Run("not with the address of a machine that is off", func(t *testing.T) {
		c.web.Sh(t, "ip link set eth0 down")
		db.Sh(t, "ip address flush dev eth0; ip address add %s/24 dev eth0; ip route add default via 10.0.0.1; ip neighbour flush all", webAddress)
		awaitMetadata(t, db, userDataPath, " 404")
	})
	t.Run("not where the answer would go to the right MAC, and be flooded", func(t *testing.T) {
		router := nettest.Place("qrouter-" + routerID(t))
		device := router.Sh(t, "ls /sys/class/net | grep qr-")
		// The machine sends from its own MAC, and silently takes the frames for the owner's too.
		db.Sh(t, "ip neighbour replace 10.0.0.1 lladdr %s dev eth0", router.Sh(t, "cat /sys/class/net/%s/address", device))
		db.Sh(t, "ip link add ear link eth0 address %s arp off type macvlan; ip link set ear addrgenmode none up", webMAC)
		db.Sh(t, "sysctl net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.ear.rp_filter=0")
		router.Sh(t, "ip neighbour replace %s lladdr %s dev %s nud reachable", webAddress, webMAC, device)
		awaitMetadata(t, db, userDataPath, " 404")
	})

	report := filepath.Join(t.TempDir(), "report.tar.gz")
	expect(t, "bugreport --all --output "+report, 0)
	told := read(t, c.logPath) + expect(t, "show network private --json", 0) + expect(t, "check "+c.flags, 0) + box.Sh(t, "tar xzOf %s", report) +
		box.Sh(t, "find %s -type f -perm /044 -exec cat {} +", c.statePath)
	if strings.Contains(told, "hush") || strings.Contains(told, "MadeUp") {
		t.Errorf("the login is given away in:\n%s", told)
	}
	if !strings.Contains(told, "a metadata request is refused") {
		t.Error("the log does not tell of the forgery")
	}
}

func TestMetadataNeedsNoRouter(t *testing.T) {
	c := newCloud(t)
	text, _, _ := strings.Cut(strings.Replace(read(t, c.topology), "dns_name: web\n", webLogin, 1), "routers:")
	write(t, c.topology, text)
	c.signal(t, unix.SIGHUP)
	c.web.Sh(t, "ip address add %s/24 dev eth0; ip route add 169.254.169.254 via %s", webAddress, serverAddress)
	awaitMetadata(t, c.web, userDataPath, "hush-hush")
}

// answerFrom has a place tell each TCP client on a port which port it has reached.
func answerFrom(t *testing.T, place nettest.Place, ports ...int) {
	for _, port := range ports {
		place.Start(t, "exec socat TCP-LISTEN:%[1]d,fork,reuseaddr SYSTEM:'echo port %[1]d'", port)
	}
}

func (c cloud) reaches(address string, port int) string {
	answer, _ := c.outside.Try("socat -T1 -u TCP:%s:%d,connect-timeout=1 -", address, port)
	return answer
}

func (c cloud) awaitAnswer(t *testing.T, address string, port int, want string) {
	t.Helper()
	nettest.Eventually(t, fmt.Sprint(address, ":", port, " answers ", want), func() bool { return strings.Contains(c.reaches(address, port), want) })
}

func TestTheFilesForwardingsLimitsAndFirewallAreEnforced(t *testing.T) {
	const gateway = "203.0.113.2"
	c := newCloud(t, "OS_FWAAS__ENABLED=false")
	c.boot(t)
	answerFrom(t, c.web, 22, 80)
	c.edit(t, "      enable_snat: true\n", `      qos_policy: slow
      port_forwardings:
        - {external_port: 2222, internal_port_id: web, internal_port: 22}
`)
	c.edit(t, "    port: web\n", `    qos_policy: slow
    port_forwardings:
      - {external_port: 2222, internal_port_id: web, internal_port: 22}
      - {external_port_range: "8080:8081", internal_port_id: web, internal_port: 80}
qos_policies:
  - {name: slow, bandwidth_limit_rules: [{max_kbps: 7000}]}
`)
	c.awaitAnswer(t, gateway, 2222, "port 22")
	c.awaitAnswer(t, webFloating, 2222, "port 22")
	c.awaitAnswer(t, webFloating, 8081, "port 80")
	router := nettest.Place("qrouter-" + routerID(t))
	nettest.Eventually(t, "both addresses are limited", func() bool {
		return strings.Count(router.Sh(t, "d=$(ls /sys/class/net | grep qg-); tc class show dev $d; tc filter show dev $d"), "rate 7Mbit") == 2
	})
	if addresses := router.Sh(t, "ip address"); strings.Count(addresses, gateway+"/") != 1 {
		t.Errorf("the router has:\n%s", addresses)
	}

	c.edit(t, "qos_policies:", `firewall_policies:
  - name: in
    firewall_rules:
      - {action: reject, protocol: tcp, destination_port: 22}
      - {action: allow, protocol: tcp, destination_ip_address: 10.0.0.10}
firewall_groups:
  - {name: wall, ingress_firewall_policy: in, ports: [{network: private}]}
qos_policies:`)
	await(t, "show router router", 0, "firewall_group", "wall", "ACTIVE")
	guarded := func() {
		t.Helper()
		c.awaitAnswer(t, webFloating, 8080, "port 80")
		if answers := c.reaches(gateway, 2222) + c.reaches(webFloating, 2222); strings.Contains(answers, "port 22") {
			t.Errorf("what the firewall rejects got: %s", answers)
		}
	}
	guarded()
	if _, err := c.web.Try("ping -n -c1 -W0.3 203.0.113.1"); err == nil {
		t.Error("a group without an egress policy lets a guest out")
	}
	expect(t, "diff", 0, "No differences")

	// As after a reboot, only the records are left. The firewall comes back with the router, though the file is spoilt.
	c.stop(t)
	expect(t, "release", 0)
	box.Sh(t, "ip netns delete %s; ip netns delete qdhcp-%s; find %s -type f ! -name 'topology-*' -delete", router, privateID, c.statePath)
	c.outside.Sh(t, "ip neighbour flush all")
	good := read(t, c.topology)
	write(t, c.topology, strings.Replace(good, "firewall_groups", "firewall_grops", 1))
	c.process = start(t, c.flags)
	await(t, "status", 1, "the topology file was refused", "firewall_grops", "last good copy")
	nettest.Eventually(t, "the guest has its lease", func() bool { return lease(t, c.web) == webAddress })
	guarded()
	if log := read(t, c.logPath); !containsAll(log, "ERROR", "its last good copy is served") {
		t.Errorf("the log does not tell of the copy:\n%s", log)
	}
	write(t, c.topology, strings.Replace(good, "action: reject", "action: allow", 1))
	c.signal(t, unix.SIGHUP)
	c.awaitAnswer(t, gateway, 2222, "port 22")
	await(t, "status", 0)
}

func TestGuestsResolveEachOtherAndWhatTheHostCan(t *testing.T) {
	// dnsmasq asks from its namespace, so it needs the servers behind the host's stub.
	for driver, resolvConf := range map[string]string{"native": "/etc/resolv.conf", "dnsmasq": "/run/systemd/resolve/resolv.conf"} {
		t.Run(driver, func(t *testing.T) {
			upstream := map[string]string{"native": "127.0.0.53", "dnsmasq": gatewayAddress}[driver]
			own := write(t, filepath.Join(t.TempDir(), "resolv.conf"), "nameserver "+upstream+"\n")
			box.Sh(t, "chmod 644 %[1]s; mkdir -p /run/systemd/resolve; test -e %[2]s || touch %[2]s; mount --bind %[1]s %[2]s", own, resolvConf)
			t.Cleanup(func() { box.Sh(t, "umount %s; rm -r /run/systemd/resolve", resolvConf) })
			c := newCloud(t, withDriver(t, driver))
			c.boot(t)
			place := map[string]nettest.Place{"native": box, "dnsmasq": c.outside}[driver]
			place.Start(t, "exec dnsmasq -d -C /dev/null --no-resolv --no-hosts -z -a %s --host-record=far.test,192.0.2.7", upstream)
			c.edit(t, "    dns_name: db\n", "")
			c.edit(t, "name: db\n", "name: Data\n")
			for _, question := range [][2]string{
				{"far.test", "192.0.2.7"}, {"data", dbAddress}, {"data.openstacklocal", dbAddress}, {"-x " + dbAddress, "data.openstacklocal."},
				{"host-10-0-0-20", dbAddress}, {"host-10-0-0-20.openstacklocal", dbAddress},
			} {
				nettest.Eventually(t, question[0]+" resolves", func() bool {
					answer, _ := c.web.Try("dig +short +tries=1 +time=1 @%s %s", serverAddress, question[0])
					return answer == question[1]
				})
			}
		})
	}
}

// leaseAs asks until a machine that tells this host name has an address.
func leaseAs(t *testing.T, machine nettest.Place, name string) (address string) {
	t.Helper()
	nettest.Eventually(t, name+" has a lease", func() bool {
		address = lease(t, machine, "-x", "hostname:"+name)
		return address != ""
	})
	return address
}

func TestAMachineThatTheFileLacksGetsALeaseAndKeepsIt(t *testing.T) {
	const newMAC = "52:54:00:00:00:01"
	c := newCloud(t)
	c.edit(t, "    cidr: 10.0.0.0/24\n", "    cidr: 10.0.0.0/24\n    dynamic_pool: {start: 10.0.0.100, end: 10.0.0.109, ssh_authorized_keys: ["+publicKey+"]}\n")
	c.boot(t)
	machine := plug(t, privateBridge, newMAC)
	address := leaseAs(t, machine, "newcomer")
	resolves := func() {
		t.Helper()
		nettest.Eventually(t, "its name resolves", func() bool {
			answer, _ := c.web.Try("dig +short +tries=1 +time=1 @%s newcomer", serverAddress)
			return answer == address && strings.HasPrefix(address, "10.0.0.10")
		})
	}
	resolves()
	awaitMetadata(t, machine, "/openstack/latest/meta_data.json", publicKey, "newcomer.openstacklocal")
	expect(t, "show network private", 0, "LEASE ENDS", newMAC, address, "newcomer", webAddress, dbMAC, serverAddress)
	expect(t, "show network public", 0, webFloating, "203.0.113.2 ")
	leases := filepath.Join(c.statePath, "netagent", "topology-leases.json")
	nettest.Eventually(t, "the lease is recorded as taken", func() bool { return !strings.Contains(read(t, leases), "offered") })

	flooder := listen(t, c.web, "udp4", ":0")
	for number := range 200 {
		request, _ := dhcpv4.NewDiscovery(net.HardwareAddr{2, 0, 0, 0, 1, byte(number)}, dhcpv4.WithOption(dhcpv4.OptHostName("newcomer")))
		if _, err := flooder.WriteTo(request.ToBytes(), udpAddress(serverAddress, dhcpv4.ServerPort)); err != nil {
			t.Fatal(err)
		}
	}
	await(t, "status", 1, "the dynamic_pool 10.0.0.100 to 10.0.0.109 is full")
	resolves()

	c.stop(t)
	expect(t, c.flags+" cleanup", 0) // which leaves as little as a reboot
	c.restart(t)
	resolves()
	if again := leaseAs(t, machine, "newcomer"); again != address {
		t.Errorf("the machine had %s, and now has %s", address, again)
	}
	t.Setenv("OS_DEFAULT__DHCP_DRIVER", "dnsmasq")
	expect(t, "check "+c.flags, 1, "dynamic_pool needs dhcp_driver = native")
}

func TestCheckPrintsTheDaemonsAddresses(t *testing.T) {
	c := newCloud(t)
	// With one address to choose from, the port gets another than it would get afresh once there are more.
	c.edit(t, "\nports:\n", "    allocation_pools: [{start: 10.0.0.77, end: 10.0.0.78}]\nports:\n  - {name: late, network: private}\n")
	await(t, "show network private", 0, "10.0.0.77")
	c.edit(t, "    allocation_pools: [{start: 10.0.0.77, end: 10.0.0.78}]\n", "")
	expect(t, "check --topology "+c.topology, 0, "[10.0.0.77] compute:nova", "[10.0.0.78] network:dhcp")
}
