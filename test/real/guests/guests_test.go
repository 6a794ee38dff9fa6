//go:build e2e

// Package guests has the DHCP clients of common images take their routes from the real binary.
package guests

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"netagent/internal/nettest"
)

func TestMain(m *testing.M) { nettest.Main(m) }

const (
	box           = nettest.Place("")
	defaultRoute  = "default via 10.0.0.1"
	metadataRoute = "169.254.169.254 via 10.0.0.254"
)

// client is a guest's DHCP client. Its script runs in the guest's own mount namespace, and never ends.
type client struct {
	name, script string
	// small clients take replies of 576 bytes only.
	small bool
}

const ownFolders = `mount -t tmpfs tmpfs /run; mount -t tmpfs tmpfs /var/lib; cd /run
	touch resolv.conf; mount --bind resolv.conf /etc/resolv.conf
`

var clients = []client{
	// A read-only /sys tells it that there is no udev to wait for.
	{name: "systemd-networkd", script: `mount -o remount,bind,ro /sys; mkdir -p systemd/network
		printf '[Match]\nName=eth0\n[Network]\nDHCP=ipv4\n' >systemd/network/eth0.network
		exec /usr/lib/systemd/systemd-networkd`},
	{name: "dhcpcd", script: "mkdir /var/lib/dhcpcd; exec dhcpcd --nobackground --ipv4only --noarp --nodelay --nodev --script /bin/true eth0"},
	{name: "dhclient", script: "exec unshare --uts dhclient -d -lf /run/leases -pf /run/pid eth0", small: true},
}

// network has either host routes, or as many further subnets, which are told as on-link routes.
type network struct {
	number, routes int
	subnets        bool
}

func (n network) String() string {
	if n.subnets {
		return fmt.Sprintf("%d_subnets", n.routes)
	}
	return fmt.Sprintf("%d_routes", n.routes)
}

func (n network) mac(client int) string {
	return fmt.Sprintf("fa:16:3e:00:%02x:%02x", n.number, client)
}

func (n network) wanted() (routes []string) {
	for i := range n.routes {
		if n.subnets {
			routes = append(routes, fmt.Sprintf("172.16.%d.0/24", i))
		} else {
			routes = append(routes, fmt.Sprintf("172.16.%d.0/24 via 10.0.0.9", i))
		}
	}
	return routes
}

// fewest is how many of the routes must arrive: all, unless the option or the reply has no room for them.
func (n network) fewest(driver string, c client) int {
	switch {
	case driver == "dnsmasq" && c.small:
		return min(n.routes, 25)
	case driver == "dnsmasq":
		return min(n.routes, 30)
	case c.small:
		return min(n.routes, 45)
	}
	return min(n.routes, 140)
}

func topology(networks []network) string {
	var nets, subnets, ports strings.Builder
	for _, n := range networks {
		fmt.Fprintf(&nets, "- {name: n%d, id: %08[1]d-0000-4000-8000-000000000000, mtu: 1450}\n", n.number)
		fmt.Fprintf(&subnets, "- name: s%d\n  network: n%[1]d\n  cidr: 10.0.0.0/24\n  host_routes:\n", n.number)
		for i := range n.routes {
			if n.subnets {
				fmt.Fprintf(&subnets, "- {name: s%d-%d, network: n%[1]d, cidr: 172.16.%[2]d.0/24, enable_dhcp: false}\n", n.number, i)
			} else {
				fmt.Fprintf(&subnets, "  - {destination: 172.16.%d.0/24, nexthop: 10.0.0.9}\n", i)
			}
		}
		for i := range clients {
			fmt.Fprintf(&ports, "- {name: p%d-%d, network: n%[1]d, mac_address: '%[3]s', fixed_ips: [{ip_address: 10.0.0.1%[2]d}]}\n", n.number, i, n.mac(i))
		}
	}
	return fmt.Sprintf("networks:\n%ssubnets:\n%sports:\n%s", &nets, &subnets, &ports)
}

// start runs a script until the test ends, and shows what it printed if the test fails.
func start(t *testing.T, place nettest.Place, script string) {
	log := filepath.Join(t.TempDir(), "log")
	place.Start(t, "exec >%s 2>&1\n%s", log, script)
	t.Cleanup(func() {
		if text, _ := os.ReadFile(log); t.Failed() {
			t.Logf("%s", text)
		}
	})
}

func serve(t *testing.T, driver string, networks []network) {
	binary := os.Getenv("NETAGENT")
	if binary == "" {
		t.Fatal("NETAGENT must name the binary: run `make test-real`")
	}
	// dnsmasq drops root, and must still reach its files.
	folder := box.Sh(t, "folder=$(mktemp -d /run/state.XXXXXX); chmod 755 $folder; echo $folder")
	file := filepath.Join(folder, "topology.yaml")
	if err := os.WriteFile(file, []byte(topology(networks)), 0o600); err != nil {
		t.Fatal(err)
	}
	command := fmt.Sprintf("env OS_DEFAULT__DHCP_DRIVER=%s OS_DEFAULT__FORCE_METADATA=true %s --topology %s --state-path %s", driver, binary, file, folder)
	t.Cleanup(func() {
		nettest.Eventually(t, "cleanup succeeds", func() bool { _, err := box.Try("%s cleanup", command); return err == nil })
	})
	start(t, box, "exec "+command)
	nettest.Eventually(t, "netagent is ready", func() bool { _, err := box.Try("%s status", binary); return err == nil })
	if _, err := box.Try("pgrep -x dnsmasq"); (err == nil) != (driver == "dnsmasq") {
		t.Fatalf("the back end is not %s", driver)
	}
}

func boot(t *testing.T, n network, client int) nettest.Place {
	guest := nettest.NewPlace(t)
	box.Sh(t, "ip link add %[1]s up master brq%08[2]d-00 type veth peer name eth0 address %[3]s netns %[1]s", guest, n.number, n.mac(client))
	// No device finishes dnsmasq's checksums on the way to a veth.
	box.Sh(t, "ethtool -K %s tx off", guest)
	guest.Sh(t, "ip link set eth0 up")
	start(t, guest, ownFolders+clients[client].script)
	return guest
}

func routesOf(t *testing.T, guest nettest.Place) (routes []string) {
	for line := range strings.Lines(guest.Sh(t, "ip -4 route")) {
		route, _, _ := strings.Cut(line, " dev ")
		routes = append(routes, route)
	}
	return routes
}

func TestGuestsGetTheirRoutes(t *testing.T) {
	networks := []network{{number: 1, routes: 31, subnets: true}}
	// With the default and metadata routes, about 25 fill a small reply's options field, and 30 an option.
	for _, routes := range []int{1, 24, 25, 26, 27, 28, 29, 30, 31, 70, 200} {
		networks = append(networks, network{number: len(networks) + 1, routes: routes})
	}
	for _, driver := range []string{"native", "dnsmasq"} {
		t.Run(driver, func(t *testing.T) {
			serve(t, driver, networks)
			for _, n := range networks {
				for i, c := range clients {
					t.Run(fmt.Sprint(n, "/", c.name), func(t *testing.T) {
						expectRoutes(t, boot(t, n, i), n.wanted(), n.fewest(driver, c))
					})
				}
			}
		})
	}
}

func expectRoutes(t *testing.T, guest nettest.Place, wanted []string, fewest int) {
	var routes []string
	defer func() {
		if t.Failed() {
			t.Logf("the guest's routes: %q", routes)
		}
	}()
	missing := func(route string) bool { return !slices.Contains(routes, route) }
	nettest.Eventually(t, fmt.Sprintf("the default route, the metadata route and %d more", fewest), func() bool {
		routes = routesOf(t, guest)
		return !missing(defaultRoute) && !missing(metadataRoute) && len(slices.DeleteFunc(slices.Clone(wanted), missing)) >= fewest
	})
}
