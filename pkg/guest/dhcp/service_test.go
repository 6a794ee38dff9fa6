package dhcp

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/internal/nettest"
	"netagent/pkg/guest/socket"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

func count(service *Service, protocol string, outcome result) uint64 {
	outcomes := service.Outcomes()
	return outcomes[slices.IndexFunc(outcomes, func(o inspect.Outcome) bool { return o.Service == protocol && o.Result == string(outcome) })].Count
}

func TestDelivery(t *testing.T) {
	l, routerMAC := newLink(t), neutron.MAC{2, 0, 0, 0, 0, 1}
	l.server.Sh(t, "ip neighbour add 10.0.0.1 lladdr %s dev tap0", routerMAC)
	l.serve(t, newService(t), endpointWith())
	w, guest := openWire(t, l.guest), guestPort.MAC
	from6 := func(source string, f frame) frame {
		f.from = netip.AddrPortFrom(ip(source), 546)
		return f
	}
	solicitation := message6(solicit, associationOf(1))
	l.server.Sh(t, "ip neighbour add fe80::1 lladdr %s dev tap0", routerMAC)
	for name, c := range map[string]struct {
		request frame
		toMAC   neutron.MAC
		to      string
	}{
		"no address yet": {frame4(message4(discover, guest)), guest, "10.0.0.10:68"},
		"broadcast flag": {frame4(message4(discover, guest, dhcpv4.WithBroadcast(true))), broadcastMAC, "255.255.255.255:68"},
		"renewal":        {frame4(message4(request, guest, from("10.0.0.10"))), guest, "10.0.0.10:68"},
		"NAK":            {frame4(message4(request, guest, from("10.0.0.99"))), broadcastMAC, "255.255.255.255:68"},
		"relay":          {frame4(message4(discover, remotePort.MAC, via("10.1.0.1"))), routerMAC, "10.1.0.1:67"},
		"remote renewal": {frame4(message4(request, remotePort.MAC, from("10.1.0.11"))), routerMAC, "10.1.0.11:68"},
		"DHCPv6":         {frame6(guest, message6(solicit, associationOf(1))), guest, "[fe80::f816:3eff:fe00:a]:546"},
		"a hidden MAC":   {from6("fe80::1234", frame6(guest, solicitation)), guest, "[fe80::1234]:546"},
		"DHCPv6 relay": {
			from6("fe80::1", frame6(routerMAC, relayed(solicitation, "2001:db8:1::1", net.IP(addr.LinkLocal(remotePort.MAC).AsSlice())))),
			routerMAC, "[fe80::1]:547",
		},
	} {
		reply := w.exchange(c.request)
		if reply.toMAC != c.toMAC || reply.to.String() != c.to || !reply.intact {
			t.Errorf("%s: sent to %s at %s, with a good checksum: %t", name, reply.to, reply.toMAC, reply.intact)
		}
	}
}

func TestClientsMakeNoNeighbourEntries(t *testing.T) {
	l, service := newLink(t), newService(t)
	endpoint, ports := stormNetwork(300)
	l.serve(t, service, endpoint)
	w := openWire(t, l.guest)
	for _, p := range ports {
		if reply := w.exchange(frame4(message4(discover, p.MAC))); reply.toMAC != p.MAC {
			t.Fatalf("the offer for %s went to %s", p.MAC, reply.toMAC)
		}
		w.exchange(frame6(p.MAC, message6(information)))
	}
	nettest.Eventually(t, "every request is done", func() bool {
		return count(service, "dhcp4", offered) == 300 && count(service, "dhcp6", informed) == 300
	})
	if entries := l.server.Sh(t, "ip neighbour show nud all | grep -v NOARP || true"); entries != "" {
		t.Errorf("left in the table:\n%s", entries)
	}

	for _, p := range ports[:100] {
		w.send(frame4(message4(discover, p.MAC, via(p.FixedIPs[0].Address.String()))))
	}
	nettest.Eventually(t, "every relay is heard", func() bool {
		return count(service, "dhcp4", offered)+count(service, "dhcp4", rateLimited) == 400
	})
	if limited := count(service, "dhcp4", rateLimited); limited < 50 {
		t.Errorf("only %d of 100 made-up relays were refused", limited)
	}
}

func TestAGuestCannotDrawANeighboursReply(t *testing.T) {
	l, thief := newLink(t), port(20, "10.0.0.20", "2001:db8::20")
	l.serve(t, newService(t), endpointWith(thief))
	w := openWire(t, l.guest)
	forged := frame4(message4(discover, guestPort.MAC))
	forged.fromMAC = thief.MAC
	if reply := w.exchange(forged); reply.toMAC != guestPort.MAC {
		t.Errorf("the neighbour's offer went to %s", reply.toMAC)
	}
	forged = frame6(guestPort.MAC, message6(solicit, associationOf(1)))
	forged.fromMAC = thief.MAC
	if reply := w.exchange(forged); reply.toMAC != thief.MAC || !bytes.Contains(reply.payload, ip("2001:db8::20").AsSlice()) {
		t.Errorf("from the neighbour's address, %s got %x", reply.toMAC, reply.payload)
	}
}

func TestWhichFramesDHCPv6Answers(t *testing.T) {
	l := newLink(t)
	l.serve(t, newService(t), endpointWith())
	w := openWire(t, l.guest)
	for name, c := range map[string]struct {
		fromMAC, toMAC neutron.MAC
		from, to       string
		answered       bool
	}{
		"all servers":        {guestPort.MAC, neutron.MAC{0x33, 0x33, 0, 1, 0, 3}, "fe80::1", "ff05::1:3", true},
		"our link-local":     {guestPort.MAC, ownPort.MAC, "fe80::1", "fe80::f816:3eff:fe00:2", true},
		"our address":        {guestPort.MAC, ownPort.MAC, "fe80::1", "2001:db8::2", true},
		"another address":    {guestPort.MAC, ownPort.MAC, "fe80::1", "2001:db8::3", false},
		"another MAC":        {guestPort.MAC, strangerMAC, "fe80::1", "ff02::1:2", false},
		"a global source":    {guestPort.MAC, ownPort.MAC, "2001:db8::10", "ff02::1:2", false},
		"an IPv4 source":     {guestPort.MAC, ownPort.MAC, "::ffff:169.254.1.1", "ff02::1:2", false},
		"from a group's MAC": {broadcastMAC, ownPort.MAC, "fe80::1", "ff02::1:2", false},
	} {
		reply := w.answerTo(frame{
			fromMAC: c.fromMAC, toMAC: c.toMAC, from: netip.AddrPortFrom(ip(c.from), 546), to: netip.AddrPortFrom(ip(c.to), 547),
			payload: message6(information).ToBytes(),
		})
		if answered := reply.payload != nil; answered != c.answered || answered && reply.from.Addr() != addr.LinkLocal(ownPort.MAC) {
			t.Errorf("%s: answered: %t, from %s", name, answered, reply.from)
		}
	}
}

func TestAReplyOverTheMTUIsBroadcastInPieces(t *testing.T) {
	l := newLink(t)
	l.serve(t, newService(t), endpointWith())
	l.server.Sh(t, "ip link set tap0 mtu 300")
	short := frame4(message4(discover, guestPort.MAC))
	short.payload = bytes.TrimRight(short.payload, "\x00")
	if first := openWire(t, l.guest).exchange(short); first.to != everyClient4 || len(first.payload) >= minMessage4 {
		t.Errorf("%d bytes went to %s", len(first.payload), first.to)
	}
}

func TestDistributedServersShareANamespace(t *testing.T) {
	router, service := nettest.NewPlace(t), newService(t)
	var wires []wire
	for i, address := range []string{"10.0.0.10", "10.0.0.77"} {
		guest, device := nettest.NewPlace(t), fmt.Sprint("qr-", i)
		nettest.Join(t, router, device, guest, "eth0")
		// A distributed router keeps a permanent entry for each port.
		router.Sh(t, "ip address add 10.0.0.1/16 dev %[1]s; ip neighbour add %s lladdr %s dev %[1]s", device, address, guestPort.MAC)
		startServer(t, service, &Endpoint{
			Device: device, Gateways: []netip.Addr{ip("10.0.0.1")},
			Network: endpointWith(port(10, address), port(20, "10.0.0.20")).Network,
			Answers: func(mac neutron.MAC) bool { return mac == guestPort.MAC },
		}, without(openSockets(t, router, device), func(b socket.Bound) bool { return b.Address.Addr().Is6() }))
		wires = append(wires, openWire(t, guest))
	}
	for i, want := range []string{"10.0.0.10", "10.0.0.77"} {
		reply := wires[i].exchange(frame4(message4(discover, guestPort.MAC)))
		if offer := decode4(t, reply.payload); offer.YourIPAddr.String() != want || offer.ServerIdentifier().String() != "10.0.0.1" {
			t.Errorf("qr-%d offers %s", i, offer.Summary())
		}
		if wires[i].answerTo(frame4(message4(discover, port(20).MAC))).payload != nil {
			t.Errorf("qr-%d answers another host's guest", i)
		}
	}
	if entries := router.Sh(t, "ip -4 neighbour show nud permanent | wc -l"); entries != "2" {
		t.Errorf("%s of the router's 2 entries are left", entries)
	}
}

func TestAPanicCostsOnePacket(t *testing.T) {
	l, service, endpoint := newLink(t), newService(t), endpointWith()
	endpoint.Answers = func(mac neutron.MAC) bool {
		if mac != guestPort.MAC {
			panic("planted")
		}
		return true
	}
	l.serve(t, service, endpoint)
	if openWire(t, l.guest).answerTo(frame4(message4(discover, darkPort.MAC))).payload != nil || count(service, "dhcp4", "panic") != 1 {
		t.Errorf("outcomes: %v", service.Outcomes())
	}
}

func TestAFloodIsLimitedAndSparesOtherNetworks(t *testing.T) {
	noisy, quiet, service := newLink(t), newLink(t), newService(t)
	noisy.serve(t, service, endpointWith())
	quiet.serve(t, service, endpointWith())
	flood, asker, question := openWire(t, noisy.guest), openWire(t, quiet.guest), frame6(guestPort.MAC, message6(solicit, associationOf(1)))
	junk, start := frame6(strangerMAC, message6(solicit, associationOf(1), compressedNames())), time.Now()
	for range 20 {
		for range 1000 {
			flood.send(junk)
		}
		asker.exchange(question)
	}
	heard := count(service, "dhcp6", unknownClient)
	if allowed := float64(answerRates6.Each+answerRates6.Assured) * (1 + time.Since(start).Seconds()); heard == 0 || float64(heard) > allowed {
		t.Errorf("%d packets of the flood were handled, and %.0f allowed", heard, allowed)
	}
}

func TestExplain(t *testing.T) {
	l, service := newLink(t), newService(t)
	server := l.serve(t, service, endpointWith())
	w := openWire(t, l.guest)
	check := func(mac neutron.MAC, wanted ...string) {
		t.Helper()
		var text string
		for _, finding := range server.Explain(mac) {
			text += fmt.Sprintln(finding.OK, finding.Text)
		}
		for _, want := range wanted {
			if !strings.Contains(text, want) {
				t.Errorf("no %q in:\n%s", want, text)
			}
		}
	}
	check(guestPort.MAC, "no request of", "would now get an OFFER of 10.0.0.10 (server 10.0.0.2, router [10.0.0.1]", "an ADVERTISE of 2001:db8::10")
	check(remotePort.MAC, "an OFFER of 10.1.0.11", "an ADVERTISE of 2001:db8:1::11")
	check(darkPort.MAC, "false DHCPv4: DISCOVER", "no address on a subnet that is served")

	w.exchange(frame4(message4(request, guestPort.MAC, from("10.0.0.99"))))
	for i := range maxStrangers + 1 {
		w.send(frame4(message4(discover, neutron.MAC{2, 5: byte(i)})))
	}
	nettest.Eventually(t, "the strangers are heard", func() bool { return count(service, "dhcp4", unknownClient) == maxStrangers+1 })
	check(guestPort.MAC, "false DHCPv4: the last request of fa:16:3e:00:00:0a was REQUEST", "it got a NAK")
	check(neutron.MAC{2, 5: 1}, "was DISCOVER", "no guest's port has its MAC")
	if server.Heard(neutron.MAC{2}) || !server.Heard(neutron.MAC{2, 5: 1}) {
		t.Error("only the oldest stranger should be forgotten")
	}
}

// runClient runs a real client with a script that records its variables, and returns a wait for some of them.
func runClient(t *testing.T, guest nettest.Place, command string) func(wanted ...string) {
	folder := t.TempDir()
	script := `#!/bin/sh
		[ "$reason" != BOUND ] || ip address replace "$new_ip_address/$new_subnet_mask" dev eth0
		echo $(env) "" >>` + folder + "/events"
	if err := os.WriteFile(filepath.Join(folder, "script"), []byte(script), 0o755); err != nil {
		t.Fatal(err)
	}
	guest.Start(t, "cd %s; touch events leases; echo 'supersede dhcp-renewal-time 2; initial-interval 1;' >conf; exec %s >log 2>&1", folder, command)
	return func(wanted ...string) {
		t.Helper()
		nettest.Eventually(t, fmt.Sprint("the client reports ", wanted), func() bool {
			events, _ := os.ReadFile(filepath.Join(folder, "events"))
			return slices.ContainsFunc(strings.Split(string(events), "\n"), func(event string) bool {
				return !slices.ContainsFunc(wanted, func(want string) bool { return !strings.Contains(" "+event, " "+want+" ") })
			})
		})
	}
}

const dhclient = "dhclient -d -sf $PWD/script -cf conf -lf leases -pf pid eth0"

// withAndWithoutOffload runs a real client's test twice. With offload, the guest's kernel leaves checksums unfinished.
func withAndWithoutOffload(t *testing.T, test func(*testing.T, link)) {
	t.Parallel()
	for _, offload := range []string{"off", "on"} {
		t.Run("offload="+offload, func(t *testing.T) {
			t.Parallel()
			l := newLink(t)
			l.guest.Sh(t, "ethtool -K eth0 tx %s", offload)
			test(t, l)
		})
	}
}

func TestUdhcpc(t *testing.T) {
	withAndWithoutOffload(t, func(t *testing.T, l link) {
		l.serve(t, newService(t), endpointWith(withOptions(guestPort, 4, "bootfile-name", "pxelinux.0", "domain-search", "a.test,b.test")))
		runClient(t, l.guest, "busybox udhcpc -f -i eth0 -O search -O staticroutes -s $PWD/script")(
			"ip=10.0.0.10", "router=10.0.0.1", "dns=10.0.0.2", "mtu=1450", "hostname=host-10-0-0-10", "boot_file=pxelinux.0",
			"search=a.test b.test", "staticroutes=10.2.0.0/24 0.0.0.0 169.254.169.254/32 10.0.0.2 0.0.0.0/0 10.0.0.1")
	})
}

func TestDhclientRenewsAndFollowsAChangedAddress(t *testing.T) {
	withAndWithoutOffload(t, func(t *testing.T, l link) {
		service := newService(t)
		server := l.serve(t, service, endpointWith())
		await := runClient(t, l.guest, dhclient)
		await("reason=RENEW", "new_ip_address=10.0.0.10", "new_domain_name=lab.test")
		server.Update(*endpointWith(port(10, "10.0.0.77")))
		await("reason=BOUND", "new_ip_address=10.0.0.77")
		if count(service, "dhcp4", nacked) == 0 {
			t.Error("the old address got no NAK")
		}
	})
}

func TestDhclient6WithALinkLocalThatHidesItsMAC(t *testing.T) {
	withAndWithoutOffload(t, func(t *testing.T, l link) {
		l.guest.Sh(t, "ip -6 address flush dev eth0; ip address add fe80::1234/64 dev eth0 nodad")
		l.serve(t, newService(t), endpointWith(port(10, "2001:db8::10", "2001:db8::11")))
		await := runClient(t, l.guest, dhclient+" -6")
		await("reason=BOUND6", "new_ip6_address=2001:db8::10", "new_dhcp6_name_servers=2001:db8::2", "new_dhcp6_domain_search=lab.test.")
		await("reason=BOUND6", "new_ip6_address=2001:db8::11")
	})
}

func TestDhclient6Stateless(t *testing.T) {
	withAndWithoutOffload(t, func(t *testing.T, l link) {
		l.serve(t, newService(t), endpointWith(withOptions(port(10, "2001:db8:2::10"), 6, "dns-server", "[2001:db8:2::53]")))
		runClient(t, l.guest, dhclient+" -6 -S")("new_dhcp6_name_servers=2001:db8:2::53", "new_dhcp6_domain_search=lab.test.")
	})
}

func cpuSeconds(b *testing.B, who int) float64 {
	var usage unix.Rusage
	if err := unix.Getrusage(who, &usage); err != nil {
		b.Fatal(err)
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano()).Seconds()
}

// BenchmarkStorm runs whole exchanges through the kernel on a network of 1,000 ports. The server's CPU is the
// process's less the client's thread's.
func BenchmarkStorm(b *testing.B) {
	for _, window := range []int{1, 32} {
		b.Run(fmt.Sprint("window=", window), func(b *testing.B) {
			l := newLink(b)
			endpoint, ports := stormNetwork(1000)
			l.serve(b, newService(b), endpoint)
			w, frames := openWire(b, l.guest), make([][2][]byte, len(ports))
			for i, p := range ports {
				for j, message := range stormMessages(p) {
					frames[i][j] = frame4(decode4(b, message)).bytes()
				}
			}
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			serverCPU := func() float64 { return cpuSeconds(b, unix.RUSAGE_SELF) - cpuSeconds(b, unix.RUSAGE_THREAD) }
			start, reply := serverCPU(), make([]byte, maxPacket)
			b.ResetTimer()
			for sent, received := 0, 0; received < 2*b.N; {
				for ; sent < min(received+window, 2*b.N); sent++ {
					if _, err := unix.Write(w.socket, frames[sent/2%len(frames)][sent%2]); err != nil {
						b.Fatal(err)
					}
				}
				if size, err := unix.Read(w.socket, reply); size >= minMessage4 {
					received++
				} else if err != nil && !errors.Is(err, unix.EINTR) {
					b.Fatal(err)
				}
			}
			b.ReportMetric(float64(b.N)/(serverCPU()-start), "exchanges/cpu-s")
		})
	}
}
