package netutil_test

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"netagent/internal/addr"
	"netagent/internal/nettest"
	. "netagent/pkg/netutil"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// bothKinds runs a test with internal ports and with veths. row gives a link's name on the switch.
func bothKinds(t *testing.T, test func(t *testing.T, ovs *vswitch, h rig, row func(spec.Link) string)) {
	for name, row := range map[string]func(spec.Link) string{"internal": func(link spec.Link) string { return link.Name }, "veth": outerEnd} {
		t.Run(name, func(t *testing.T) {
			ovs := startSwitch(t, "")
			options := ovs.options()
			options.UseVeth = name == "veth"
			test(t, ovs, startHost(t, options, func(h *Host) { h.SetSweepInterval(time.Hour) }), row)
		})
	}
}

func twoEnds(h rig) (a, b spec.Plan) {
	return spec.Plan{Namespace: h.namespace(), Links: []spec.Link{newPort("qr-", "n", "10.0.0.1/24")}},
		spec.Plan{Namespace: h.namespace(), Links: []spec.Link{newPort("qg-", "n", "10.0.0.2/24")}}
}

func TestAddressesAreAnnouncedWhenTheirPortIsWired(t *testing.T) {
	bothKinds(t, func(t *testing.T, ovs *vswitch, h rig, row func(spec.Link) string) {
		a, b := twoEnds(h)
		a.Links[0].Announce = false // so that no round of a new address is under way
		h.apply(a)
		h.apply(b)
		a.Links = []spec.Link{a.Links[0]}
		a.Links[0].Announce = true
		h.apply(a)
		neighbour := nettest.Place(b.Namespace)
		neighbour.Sh(t, "ip neighbour replace 10.0.0.1 dev %s lladdr 02:00:00:00:00:99 nud stale", b.Links[0].Name)
		ovs.wire(row(b.Links[0]))
		ovs.wire(row(a.Links[0]))
		nettest.Eventually(t, "the neighbour learns the MAC", func() bool {
			return strings.Contains(neighbour.Sh(t, "ip neighbour show 10.0.0.1"), macText(a.Links[0]))
		})
	})
}

func TestAFrozenSwitchIsWaitedForOnceAndStopsNoRepair(t *testing.T) {
	ovs := startSwitch(t, "")
	patient := startHost(t, ovs.options())
	plan, _ := twoEnds(patient)
	patient.apply(plan)
	in(plan.Namespace).Sh(t, "ip address flush dev %s", plan.Links[0].Name)
	const newPorts = 100
	for range newPorts {
		plan.Links = append(plan.Links, newPort("qr-", "n"))
	}
	options := ovs.options()
	options.OVSDBTimeout = 2 * time.Second
	h := startHost(t, options)
	nettest.Eventually(t, "OVSDB is reached", func() bool { return h.Ready(t.Context()) == nil })
	_ = ovs.daemon.Process.Signal(syscall.SIGSTOP)
	defer func() { _ = ovs.daemon.Process.Signal(syscall.SIGCONT) }()
	if _, err := h.Apply(t.Context(), plan); err == nil || !strings.Contains(err.Error(), "ovs-vswitchd did not act") {
		t.Fatalf("got %v", err)
	}
	wantText(t, in(plan.Namespace).Sh(t, "ip address"), "10.0.0.1/24")
	if asked := len(strings.Fields(ovs.ctl("list-ports br-int"))); asked > newPorts/2 {
		t.Errorf("%d ports waited for the switch in turn", asked)
	}
}

func TestSwitchPortsFromPlugToUnplug(t *testing.T) {
	bothKinds(t, func(t *testing.T, ovs *vswitch, h rig, row func(spec.Link) string) {
		a, b := twoEnds(h)
		link := a.Links[0]
		h.apply(a)
		h.apply(b)
		wantText(t, ovs.ctl("get port %[1]s tag vlan_mode trunks -- get interface %[1]s external_ids", row(link)),
			"4095\ntrunk\n[4095]", link.Port.ID, macText(link), "iface-status=active")
		h.wantState(a.Namespace, link.Name, PortUnwired)
		ovs.wire(row(link), row(b.Links[0]))
		h.wantState(a.Namespace, link.Name, PortWired)
		if changes := h.apply(a); len(changes) > 0 || ovs.ctl("get port %s tag", row(link)) != "7" || !h.Plugged(link.MAC) {
			t.Errorf("the L2 agent's work did not stay: %v", changes)
		}
		mustPing(t, a.Namespace, "10.0.0.2")
		// Unlike ping, TCP leaves its checksums to the device.
		var listener net.Listener
		if err := namespace.Do(b.Namespace, func() (err error) { listener, err = net.Listen("tcp4", ":7000"); return err }); err != nil {
			t.Fatal(err)
		}
		defer listener.Close()
		conn, err := namespace.Dial(t.Context(), a.Namespace, "tcp", netip.MustParseAddrPort("10.0.0.2:7000"))
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()

		h.apply(spec.Plan{Namespace: a.Namespace})
		box.Sh(t, "ip netns delete %s", b.Namespace)
		restarted := startHost(t, ovs.options())
		if known, err := restarted.Namespaces(t.Context()); err != nil || !slices.Contains(known, b.Namespace) {
			t.Errorf("namespaces %v, %v", known, err)
		}
		if _, err := restarted.Remove(t.Context(), b.Namespace); err != nil {
			t.Fatal(err)
		}
		if left := ovs.ctl("list-ports br-int"); left != "" || h.Plugged(link.MAC) {
			t.Errorf("left on the switch: %s", left)
		}
		wantText(t, box.Sh(t, "ip link; ip -n %s link", a.Namespace), "!"+link.Name[3:], "!"+b.Links[0].Name[3:])
	})
}

func TestSwitchDamageHeals(t *testing.T) {
	bothKinds(t, func(t *testing.T, ovs *vswitch, h rig, row func(spec.Link) string) {
		a, b := twoEnds(h)
		link := a.Links[0]
		h.apply(a)
		h.apply(b)
		ovs.wire(row(link), row(b.Links[0]))
		calls, await := h.watch(a.Namespace)
		for _, damage := range []string{
			"ovs-vsctl del-port ROW", "ip -n NS link delete DEV", "ip netns delete NS", "ovs-vsctl clear interface ROW external_ids",
		} {
			h.quiet(a.Namespace)
			calls.Store(0)
			box.Sh(t, "%s", strings.NewReplacer("NS", string(a.Namespace), "DEV", link.Name, "ROW", row(link)).Replace(damage))
			await(damage)
			h.apply(a)
			wantText(t, ovs.ctl("get interface %s external_ids", row(link)), link.Port.ID)
			ovs.wire(row(link))
			mustPing(t, a.Namespace, "10.0.0.2")
		}
	})
}

func TestAPortMovesBetweenNamespacesInEitherOrder(t *testing.T) {
	bothKinds(t, func(t *testing.T, ovs *vswitch, h rig, row func(spec.Link) string) {
		stays, old := twoEnds(h)
		h.apply(stays)
		h.apply(old)
		ovs.wire(row(stays.Links[0]))
		for _, order := range []string{"new first", "old first", "at once"} {
			moved := spec.Plan{Namespace: h.namespace(), Links: old.Links}
			leave := func() {
				if _, err := h.Apply(t.Context(), spec.Plan{Namespace: old.Namespace}); err != nil {
					t.Error(order, err)
				}
			}
			var group sync.WaitGroup
			switch order {
			case "old first":
				leave()
			case "at once":
				group.Go(leave)
			}
			h.apply(moved)
			group.Wait()
			leave()
			if _, err := h.Remove(t.Context(), old.Namespace); err != nil {
				t.Fatal(err)
			}
			ovs.wire(row(moved.Links[0]))
			mustPing(t, moved.Namespace, "10.0.0.1")
			old = moved
		}
	})
}

func TestAStockAgentsPortIsAdopted(t *testing.T) {
	bothKinds(t, func(t *testing.T, ovs *vswitch, h rig, row func(spec.Link) string) {
		a, b := twoEnds(h)
		link, kind := a.Links[0], "type=internal"
		a.Routes = []spec.Route{via("0.0.0.0/0", "10.0.0.2")}
		if h.UsesVeth() {
			kind = ""
			box.Sh(t, "ip link add %s up mtu 1450 type veth peer name %s", row(link), link.Name)
		}
		ovs.ctl("add-port br-int %[1]s tag=7 -- set interface %[1]s %s external_ids:iface-id=%s external_ids:iface-status=active "+
			`external_ids:attached-mac='"%s"'`, row(link), kind, link.Port.ID, macText(link))
		box.Sh(t, "ip netns add %s; ip link set %s address %s netns %[1]s", a.Namespace, link.Name, macText(link))
		in(a.Namespace).Sh(t, `echo 1 >/proc/sys/net/ipv4/conf/all/promote_secondaries; ip link set lo up; ip link set %[1]s mtu 1450 up
			ip address add 10.0.0.1/24 brd + dev %[1]s; ip route add default via 10.0.0.2 proto static`, link.Name)
		h.apply(b)
		ovs.wire(row(b.Links[0]))
		mustPing(t, b.Namespace, "10.0.0.1")
		mustPing(t, b.Namespace, addr.LinkLocal(link.MAC).String()+"%"+b.Links[0].Name)
		identity := func() string {
			return ovs.ctl("get interface %[1]s _uuid ofport external_ids -- get port %[1]s _uuid tag", row(link)) +
				in(a.Namespace).Sh(t, "cat /sys/class/net/%[1]s/ifindex /sys/class/net/%[1]s/carrier_changes", link.Name)
		}
		before := identity()

		// The option may have changed since the port was plugged.
		options := ovs.options()
		options.UseVeth = !h.UsesVeth()
		if changes := startHost(t, options).apply(a); len(changes) > 0 || identity() != before {
			t.Errorf("made %v; %s became %s", changes, before, identity())
		}
		wantText(t, ovs.ctl("get port %s external_ids", row(link)), string(a.Namespace))
		written := box.Sh(t, "grep -c netagent-namespace %s/conf.db", ovs.dir)
		h.apply(a)
		if box.Sh(t, "grep -c netagent-namespace %s/conf.db", ovs.dir) != written {
			t.Error("a later Apply wrote to the database")
		}
	})
}

func TestOVSDBOutage(t *testing.T) {
	ovs := startSwitch(t, "")
	h := startHost(t, ovs.options())
	a, b := twoEnds(h)
	h.apply(a)
	h.apply(b)
	ovs.wire(a.Links[0].Name, b.Links[0].Name)
	ovs.kill(ovs.server)
	nettest.Eventually(t, "the outage is seen", func() bool { return h.Ready(t.Context()) != nil })

	a.Links = []spec.Link{a.Links[0]}
	a.Links[0].Addresses = cidrs("10.0.0.3/24")
	startHost(t, ovs.options()).apply(a)
	a.Links = append(a.Links, newPort("qr-", "n"))
	_, plugErr := h.Apply(t.Context(), a)
	_, unplugErr := h.Apply(t.Context(), spec.Plan{Namespace: b.Namespace})
	_, removeErr := h.Remove(t.Context(), b.Namespace)
	_, diffErr := h.Diff(t.Context(), b)
	for _, err := range []error{plugErr, unplugErr, removeErr, diffErr} {
		wantText(t, fmt.Sprint(err), "OVSDB is unreachable")
	}
	// Packets cannot be the judge: the userspace datapath stops while it has no database.
	wantText(t, describe(t, a.Namespace)+describe(t, b.Namespace), "10.0.0.3/24", "!10.0.0.1/24", "10.0.0.2/24")

	_, await := h.watch(a.Namespace)
	ovs.startServer()
	await("a port that can now be plugged")
	h.apply(a)
	h.apply(b)
	mustPing(t, b.Namespace, "10.0.0.3")
}

func TestAPortThatCannotBeUnpluggedStopsForwarding(t *testing.T) {
	bothKinds(t, func(t *testing.T, ovs *vswitch, h rig, _ func(spec.Link) string) {
		both := guardedPlan(h.namespace())
		both.Links = []spec.Link{newPort("qr-", "n", "10.0.0.1/24"), newPort("qr-", "m", "10.1.0.1/24")}
		h.apply(both)
		ovs.kill(ovs.server)
		nettest.Eventually(t, "the outage is seen", func() bool { return h.Ready(t.Context()) != nil })
		standing := func() string { return in(both.Namespace).Sh(t, "ip route; ip link show up") }

		one := both
		one.Links = both.Links[:1]
		_, err := h.Apply(t.Context(), one)
		wantText(t, fmt.Sprint(err), "OVSDB is unreachable")
		wantText(t, standing(), "10.0.0.0/24", "!10.1.0.0/24", "!"+both.Links[1].Name)

		h.apply(both)
		wantText(t, standing(), "10.0.0.0/24", "10.1.0.0/24")
	})
}

func TestInternalPortsComeBackAfterASwitchRestart(t *testing.T) {
	ovs := startSwitch(t, "")
	options := ovs.options()
	h := startHost(t, options, func(h *Host) { h.SetSweepInterval(time.Hour) })
	a, b := twoEnds(h)
	h.apply(a)
	h.apply(b)
	ovs.wire(a.Links[0].Name, b.Links[0].Name)
	_, awaitA := h.watch(a.Namespace)
	_, awaitB := h.watch(b.Namespace)
	ovs.kill(ovs.daemon)
	if changes := h.apply(a); len(changes) > 0 {
		t.Errorf("while the switch is down: %v", changes)
	}
	in(b.Namespace).Sh(t, "ip link delete %s", b.Links[0].Name)
	options.OVSDBTimeout = time.Second
	impatient := startHost(t, options)
	nettest.Eventually(t, "OVSDB answers", func() bool { return impatient.Ready(t.Context()) == nil })
	if _, err := impatient.Apply(t.Context(), b); err == nil {
		t.Error("plugged without ovs-vswitchd")
	}
	ovs.startDaemon()
	awaitA("a dead device")
	awaitB("a missing device")
	h.apply(a)
	h.apply(b)
	// Neither has lost its VLAN.
	h.wantState(b.Namespace, b.Links[0].Name, PortWired)
	mustPing(t, a.Namespace, "10.0.0.2")
	// Before the new daemon ends with the test.
	h.apply(spec.Plan{Namespace: a.Namespace})
	h.apply(spec.Plan{Namespace: b.Namespace})
}

func TestConcurrentPlugsShareTransactions(t *testing.T) {
	ovs := startSwitch(t, "")
	h := startHost(t, ovs.options())
	transactions := func() int {
		count, _ := strconv.Atoi(ovs.ctl("get open_vswitch . next_cfg"))
		return count
	}
	const routers = 12
	before := transactions()
	var group sync.WaitGroup
	for range routers {
		plan := routerPlan(h.namespace(), 1)
		group.Go(func() {
			if _, err := h.Apply(t.Context(), plan); err != nil {
				t.Error(err)
			}
		})
	}
	group.Wait()
	if ports, used := len(strings.Fields(ovs.ctl("list-ports br-int"))), transactions()-before; ports != 2*routers || used >= ports {
		t.Errorf("%d ports in %d transactions", ports, used)
	}
}

func TestRemotes(t *testing.T) {
	nettest.NeedRoot(t)
	dir := t.TempDir()
	box.Sh(t, `cd %s; key="-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
		for ca in ca other; do openssl req -x509 $key -subj /CN=$ca -keyout $ca.key -out $ca.pem; done
		for end in server client; do
			openssl req $key -subj /CN=$end -keyout $end.key | openssl x509 -req -CA ca.pem -CAkey ca.key -out $end.pem
		done`, dir)
	ovs := startSwitch(t, fmt.Sprintf("--remote=ptcp:6640:127.0.0.1 --remote=pssl:6641:127.0.0.1 -p %[1]s/server.key -c %[1]s/server.pem -C %[1]s/ca.pem", dir))
	ssl := func(key, authority string) Options {
		options := switchOptions("ssl:127.0.0.1:6641")
		options.OVSDBKeyFile = dir + "/" + key + ".key"
		options.OVSDBCertFile = dir + "/" + key + ".pem"
		options.OVSDBCAFile = dir + "/" + authority + ".pem"
		return options
	}
	otherBridge := ovs.options()
	otherBridge.Bridge = "br-other"
	for _, test := range []struct {
		options Options
		failure string
	}{
		{switchOptions("tcp:127.0.0.1"), ""},
		{switchOptions("unix:" + dir + "/none, " + ovs.options().OVSDB), ""},
		{ssl("client", "ca"), ""},
		{ssl("client", "other"), "unknown authority"},
		{ssl("other", "ca"), "OVSDB is unreachable"},
		{ssl("missing", "ca"), "missing.pem"},
		{switchOptions("ptcp:6640"), "not a unix:, tcp: or ssl: address"},
		{otherBridge, "bridge br-other does not exist"},
	} {
		h := startHost(t, test.options)
		_, err := h.Apply(t.Context(), spec.Plan{Namespace: h.namespace(), Links: []spec.Link{newPort("tap", "n")}})
		if (err == nil) != (test.failure == "") || !strings.Contains(fmt.Sprint(err), test.failure) {
			t.Errorf("%s: got %v, want %q", test.options.OVSDB, err, test.failure)
		}
	}
}
