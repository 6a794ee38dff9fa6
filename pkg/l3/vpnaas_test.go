package l3

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"netagent/internal/nettest"
	"netagent/pkg/l3/ext/vpnaas/strongswan"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
)

func TestVPNChangesAndRestartsSpareOtherTunnels(t *testing.T) {
	c := newVPNCloud(t, 3)
	c.start()
	kept, keptFar, cut, cutFar := end(1, 2), end(2, 1), end(1, 3), end(3, 1)
	kept.MTU = 1300
	c.join(&kept, &keptFar)
	c.awaitTraffic(1, 2)
	spis := c.spis(2)
	inRouter(1).Sh(t, "iptables-save -t mangle | grep -q 'set-mss 1260'")
	if sas := swanctl(t, c.folder(2), "--list-sas"); !strings.Contains(sas, "203.0.113.101[4500]") {
		t.Errorf("charon's port is translated:\n%s", sas)
	}

	// This flow is translated, because it is older than its connection.
	c.machines[1].Start(t, "ping -q -c 3000 -i 0.02 10.3.0.10")
	nettest.Eventually(t, "a subnet without a VPN is outside", func() bool { return c.leaked() != "0" })
	c.join(&cut, &cutFar)
	nettest.Eventually(t, "the old flow is answered", succeeds(inRouter(1), "conntrack -L -p icmp -d 10.3.0.10 -r 10.3.0.10 -q 10.1.0.10 | grep -v UNREPLIED | grep -q src="))
	leaked := c.leaked()

	cut.AdminStateUp = false
	c.set(cut)
	c.await(neutron.VPNDown, cut, cutFar)
	c.mustBeCut(1, 3)
	c.mustBeCut(3, 1)
	cut.AdminStateUp, cut.Key = true, neutron.NewPreSharedKey("another")
	c.set(cut)
	c.await(neutron.VPNDown, cut)
	c.mustBeCut(1, 3)
	cutFar.Key = cut.Key
	c.set(cutFar)
	c.awaitTraffic(1, 3)

	cut.IKE.PFS = "group99"
	c.set(cut)
	c.await(neutron.VPNError, cut)
	c.mustBeCut(1, 3)
	if fault := c.shown(cut).Fault; !strings.Contains(fault, `pfs "group99"`) {
		t.Errorf("the reason is %q", fault)
	}
	if now := c.leaked(); now != leaked {
		t.Errorf("%s packets had left in clear text before the connection, and now %s have", leaked, now)
	}
	cut.IKE.PFS = "group19"
	c.set(cut)
	c.await(neutron.VPNActive, cut, cutFar)

	// A connection that goes while no agent runs, and a server that does not list VPNs at first.
	c.stop()
	c.delete(cut)
	c.change(func() { c.listingErr, c.reported[kept.ID] = errors.New("KeyError"), neutron.VPNDown })
	c.options.Extensions = c.extensions()
	c.agent, c.stop = startAlone(t, c.options)
	c.agent.Notify(neutron.ResyncNeeded{})
	c.awaitError(1, "KeyError")
	c.awaitTraffic(1, 3)
	c.change(func() { c.listingErr = nil })
	c.await(neutron.VPNDown, cutFar)
	c.await(neutron.VPNActive, kept)
	c.awaitNoDiff()
	inRouter(1).Sh(t, "ip rule | grep -q 'lookup 220'; ip route show table 220 | grep -q 10.2.0.0/24")
	if now := c.spis(2); now != spis || !c.reaches(1, 2)() {
		t.Errorf("the other tunnel was disturbed: its SAs were %s, and are %s", spis, now)
	}

	// The peer is not told of this end.
	box.Sh(t, "kill -KILL $(cat %s/charon.pid)", c.folder(1))
	nettest.Eventually(t, "another charon negotiates", func() bool { return c.reaches(1, 2)() && c.spis(2) != spis })

	c.delete(kept)
	c.await(neutron.VPNDown, keptFar)
	nettest.Eventually(t, "the router's VPN leaves no trace", func() bool { return !c.settings.HasTrace(id(1)) })
	c.awaitNoDiff()
	inRouter(1).Sh(t, "! ip rule | grep 220 && ! iptables-save | grep vpn && test -z \"$(ip netns pids %s | xargs ps -o comm= | grep charon)\"", inRouter(1))
}

func TestVPNPolicies(t *testing.T) {
	c := newVPNCloud(t, 2)
	// Nothing but the policy is then accepted.
	c.settings.Libreswan = true
	c.start()
	type row struct {
		version          int
		aggressive       bool
		ike, ipsec       neutron.Algorithms
		wantIKE, wantESP string
	}
	of := func(encryption, auth, pfs string) neutron.Algorithms {
		return neutron.Algorithms{Encryption: encryption, Auth: auth, PFS: pfs}
	}
	for _, r := range []row{
		{1, false, of("aes-256", "sha1", "group5"), of("aes-192", "sha384", "group2"), "AES_CBC-256/HMAC_SHA1_96/PRF_HMAC_SHA1/MODP_1536", "ESP AES_CBC-192 HMAC_SHA2_384_192"},
		{1, true, of("3des", "sha512", "group14"), of("aes-128-gcm-16", "sha1", "group14"), "3DES_CBC/HMAC_SHA2_512_256/PRF_HMAC_SHA2_512/MODP_2048", "ESP AES_GCM_16-128"},
		{2, false, of("aes-256-gcm-12", "sha384", "group31"), of("aes-256-ccm-8", "sha256", "group20"), "AES_GCM_12-256/PRF_HMAC_SHA2_384/CURVE_25519", "ESP AES_CCM_8-256"},
		{2, false, of("aes-192-ctr", "aes-xcbc", "group28"), of("aes-128-ctr", "aes-cmac", "group23"), "AES_CTR-192/AES_XCBC_96/PRF_AES128_XCBC/ECP_256_BP", "ESP AES_CTR-128 AES_CMAC_96"},
	} {
		near, far := end(1, 2), end(2, 1)
		for _, e := range []*routerConnection{&near, &far} {
			e.IKE.Version, e.IKE.Aggressive, e.IKE.Algorithms, e.IPsec.Algorithms = r.version, r.aggressive, r.ike, r.ipsec
		}
		c.join(&near, &far)
		c.rekey(1, "child")
		c.awaitTraffic(1, 2)
		sas := swanctl(t, c.folder(2), "--list-sas")
		if summary := c.shown(near).Summary; !strings.Contains(sas, r.wantIKE) || !strings.Contains(sas, fmt.Sprint("IKEv", r.version)) || !strings.HasSuffix(summary, r.wantESP) {
			t.Errorf("%+v gives %s, and\n%s", r, summary, sas)
		}
	}
}

func TestVPNWithSeveralSubnetsAndConnectionsToOnePeer(t *testing.T) {
	c := newVPNCloud(t, 2)
	router := vpnRouter(1)
	router.Interfaces = append(router.Interfaces, port(300, 910, "10.3.0.1/24"), port(301, 911, "10.4.0.1/24"))
	c.routers[id(1)] = router
	c.machines[3], c.machines[4] = newGuest(t, 910, "10.3.0.10/24"), newGuest(t, 911, "10.4.0.10/24")
	c.start()
	for version := 1; version <= 2; version++ {
		near, far := end(1, 2), end(2, 1)
		near.IKE.Version, far.IKE.Version = version, version
		second, secondFar := near, far
		second.ID, secondFar.ID = id(2000), id(2001)
		second.LocalCIDRs = []netip.Prefix{prefix("10.4.0.0/24")}
		near.LocalCIDRs = append(near.LocalCIDRs, prefix("10.3.0.0/24"))
		far.PeerCIDRs, secondFar.PeerCIDRs = near.LocalCIDRs, second.LocalCIDRs
		c.join(&near, &far)
		c.join(&second, &secondFar)
		for _, machine := range []int{1, 3, 4} {
			c.awaitTraffic(machine, 2)
		}

		near.LocalCIDRs = near.LocalCIDRs[:1]
		c.set(near)
		c.await(neutron.VPNActive, near)
		if c.reaches(3, 2)() || c.reaches(2, 3)() || !c.reaches(4, 2)() {
			t.Errorf("IKEv%d: the subnet that was taken out is still carried, or the second connection's is not", version)
		}
		c.awaitTraffic(1, 2)
		c.delete(second)
		c.await(neutron.VPNDown, secondFar)
		c.delete(secondFar)
	}
}

func TestVPNCarriesIPv6AndOutlastsADeadPeer(t *testing.T) {
	c := newVPNCloud(t, 2)
	near, far := end(1, 2), end(2, 1)
	for n, e := range map[int]*routerConnection{1: &near, 2: &far} {
		router := vpnRouter(n)
		router.GatewayPort = new(port(n+100, outerNetwork, fmt.Sprintf("203.0.113.%d/24", n+100), fmt.Sprintf("2001:db8:ffff::%d/64", n+100)))
		router.Interfaces = []neutron.RouterPort{port(n+200, innerNetwork+n-1, fmt.Sprintf("2001:db8:%d::1/64", n))}
		c.routers[id(n)] = router
		c.machines[n] = newGuest(t, innerNetwork+n-1, fmt.Sprintf("2001:db8:%d::10/64", n))
		e.LocalCIDRs = []netip.Prefix{prefix(fmt.Sprintf("2001:db8:%d::/64", n))}
		e.PeerCIDRs = []netip.Prefix{prefix(fmt.Sprintf("2001:db8:%d::/64", 3-n))}
		e.LocalAddress, e.PeerAddress = ip(fmt.Sprint("2001:db8:ffff::", n+100)), ip(fmt.Sprint("2001:db8:ffff::", 103-n))
		e.IKE.Version = 1
	}
	near.DPD = neutron.DeadPeerDetection{Action: neutron.DPDRestart, Interval: time.Second, Timeout: 2 * time.Second}
	c.start()
	c.join(&near, &far)
	nettest.Eventually(t, "the tunnel carries IPv6", pings(c.machines[1], "2001:db8:2::10"))
	c.awaitNoDiff()

	box.Sh(t, "kill -STOP $(cat %s/charon.pid)", c.folder(2))
	c.await(neutron.VPNDown, near)
	box.Sh(t, "kill -CONT $(cat %s/charon.pid)", c.folder(2))
	c.await(neutron.VPNActive, near)
}

// Libreswan and strongSwan cannot both be installed, so a program that only has pluto's name stands for it.
func TestVPNReplacesPlutoOnlyWithACharon(t *testing.T) {
	c := newVPNCloud(t, 2)
	c.settings.Libreswan = true
	c.start()
	c.stop()
	folder := filepath.Join(c.settings.ConfigBaseDir, string(id(1)), "var", "run", "pluto")
	box.Sh(t, "mkdir -p %[1]s; cp /bin/sleep /run/pluto", folder)
	inRouter(1).Start(t, "echo $$ >%s/pluto.pid; exec /run/pluto 600", folder)
	plutoRuns := succeeds(box, "pgrep -x -r S,R pluto")
	nettest.Eventually(t, "pluto runs", plutoRuns)
	if _, leftovers := c.settings.Survey(); len(leftovers) != 1 || leftovers[0] != (strongswan.Leftover{Router: id(1), Program: "pluto"}) {
		t.Errorf("the survey finds %v", leftovers)
	}

	near, far := end(1, 2), end(2, 1)
	box.Sh(t, "cd %s/charon; mv vici.conf vici.off", c.settings.ConfigArea)
	c.set(near)
	c.start()
	c.await(neutron.VPNError, near)
	nettest.Eventually(t, "the router forwards", pings(c.machines[1], "203.0.113.7"))
	c.mustBeCut(1, 2)
	if other, _ := c.agent.Show(t.Context(), id(2)); other.LastError != "" || !strings.Contains(c.shown(near).Fault, "vici") || !plutoRuns() {
		t.Errorf("pluto has ended, or the other router has the error %q, and the connection %q", other.LastError, c.shown(near).Fault)
	}

	box.Sh(t, "cd %s/charon; mv vici.off vici.conf", c.settings.ConfigArea)
	c.set(far)
	c.awaitTraffic(1, 2)
	c.stop()
	changes, err := strongswan.HandBack(t.Context(), c.settings.RunPath, c.options.Store, id(1), plan.RouterNamespace(id(1)))
	if err != nil || plutoRuns() || inRouter(1).Sh(t, "ss -Hlun sport 500") != "" {
		t.Errorf("pluto still runs, or the hand-back has not freed IKE's port: %v, %v", changes, err)
	}
}

// stockCommand runs the ipsec command as a stock agent does, which sees only its own files.
func stockCommand(t *testing.T, folder string, router int, arguments string) string {
	t.Helper()
	return inRouter(router).Sh(t, "mount --bind %[1]s/etc /etc; mount --bind %[1]s/var/run /run; ipsec %[2]s", folder, arguments)
}

func writeStockFiles(t *testing.T, c *vpnCloud, folder string, conns string) {
	t.Helper()
	box.Sh(t, "mkdir -p %[1]s/etc %[1]s/var/run; cp -r /etc/strongswan.conf %[1]s/etc; cp -rT %[2]s %[1]s/etc/strongswan.d", folder, c.settings.ConfigArea)
	for name, text := range map[string]string{"ipsec.conf": "config setup\n" + conns, "ipsec.secrets": `203.0.113.101 203.0.113.102 : PSK "a secret"` + "\n"} {
		if err := os.WriteFile(filepath.Join(folder, "etc", name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
}

const stockConn = `conn %s
 keyexchange=ikev2
 authby=psk
 mobike=no
 left=203.0.113.101
 leftsubnet=10.1.0.0/24
 right=203.0.113.102
 rightsubnet=10.2.0.0/24
 ike=aes128-sha256-ecp256
 esp=aes128-sha256-ecp256
 auto=route
`

func TestVPNTakeoverAndHandBack(t *testing.T) {
	c := newVPNCloud(t, 2)
	near, far := end(1, 2), end(2, 1)
	far.ResponseOnly = true
	c.set(far)
	c.start()
	c.stop()
	folder := filepath.Join(c.settings.ConfigBaseDir, string(id(1)))
	writeStockFiles(t, c, folder, fmt.Sprintf(stockConn, near.ID))
	stockCommand(t, folder, 1, "start")
	nettest.Eventually(t, "starter loads the connection", func() bool { return strings.Contains(stockCommand(t, folder, 1, "status || true"), "ROUTED") })
	stockCommand(t, folder, 1, "up "+string(near.ID))
	inRouter(1).Sh(t, "iptables -I FORWARD -s 10.2.0.0/24 -d 10.1.0.0/24 -m policy --dir in --pol ipsec --reqid 1 --proto esp -j ACCEPT")
	spis := c.spis(2)

	c.set(near)
	c.start()
	c.await(neutron.VPNActive, near)
	c.awaitTraffic(1, 2)
	c.awaitNoDiff()
	if now := c.spis(2); now != spis {
		t.Errorf("the takeover has replaced the SAs %s by %s", spis, now)
	}
	inRouter(1).Sh(t, "! iptables-save | grep reqid")
	c.rekey(2, "child")
	c.rekey(2, "ike")
	c.awaitTraffic(1, 2)
	if sas := swanctl(t, folder+"/var/run", "--list-sas"); strings.Contains(sas, "ike_") {
		t.Errorf("the adopted tunnel has not lived through a rekeying:\n%s", sas)
	}

	// The key that the stock agent loaded would be used in the place of this one.
	near.Key = neutron.NewPreSharedKey("another")
	far.Key = near.Key
	c.join(&near, &far)
	c.awaitTraffic(1, 2)
	near.Key = neutron.NewPreSharedKey("a secret")
	far.Key = near.Key

	// Now with a charon that netagent has started.
	box.Sh(t, "kill -KILL $(cat %s/var/run/charon.pid)", folder)
	c.join(&near, &far)
	c.awaitTraffic(1, 2)
	c.stop()
	spis = c.spis(2)
	if _, err := strongswan.HandBack(t.Context(), c.settings.RunPath, c.options.Store, id(1), plan.RouterNamespace(id(1))); err != nil {
		t.Fatal(err)
	}
	if conns := swanctl(t, c.folder(1), "--list-conns"); strings.Contains(conns, "ike_") || !strings.Contains(conns, string(near.ID)) {
		t.Errorf("after the hand-back charon holds:\n%s", conns)
	}
	writeStockFiles(t, c, folder, fmt.Sprintf(stockConn, near.ID))
	if status := stockCommand(t, folder, 1, "status; ipsec rereadsecrets; ipsec reload"); !strings.Contains(status, "INSTALLED") || c.spis(2) != spis {
		t.Errorf("the stock agent finds:\n%s", status)
	}
	swanctl(t, c.folder(2), "--terminate --ike-id "+c.saID(2, "ike"))
	nettest.Eventually(t, "the stock agent's files raise the tunnel", func() bool { return c.reaches(1, 2)() && c.spis(2) != spis })

	spis = c.spis(2)
	c.start()
	c.awaitNoDiff()
	if now := c.spis(2); now != spis {
		t.Errorf("the second takeover has replaced the SAs %s by %s", spis, now)
	}
}

func TestVPNIdsAndKeysStayText(t *testing.T) {
	c := newVPNCloud(t, 2)
	c.start()
	const key = "0x51ecre7 \"k\" : #1 {é} \\\ninclude /etc/passwd\x00end"
	near, far := end(1, 2), end(2, 1)
	near.LocalID = neutron.IKEIdentity{Text: "a\"\n\tleftupdown=/bin/false\nconn evil # C=x %any"}
	near.PeerID = neutron.IKEIdentity{Text: "%any"}
	far.LocalID, far.PeerID = neutron.IKEIdentity{Text: "someone.else"}, near.LocalID
	near.Key, far.Key = neutron.NewPreSharedKey(key), neutron.NewPreSharedKey(key)
	far.ResponseOnly = true
	c.set(far)
	c.await(neutron.VPNDown, far)
	c.set(near)
	nettest.Eventually(t, "the peer refuses the id", succeeds(box, "grep -q 'received AUTHENTICATION_FAILED' %s/log", c.settings.ConfigArea))
	far.LocalID = near.PeerID
	c.set(far)
	c.awaitTraffic(1, 2)

	detail, _ := c.agent.Show(t.Context(), id(1))
	told, err := json.Marshal([]any{detail, c.agent.Status(), c.agent.Diff(t.Context())})
	if err != nil {
		t.Fatal(err)
	}
	c.stop()
	files := box.Sh(t, "find %s %s %s -type f -exec cat {} +; cat /proc/[0-9]*/cmdline || true", c.options.Store.Path(), c.settings.RunPath, c.settings.ConfigArea)
	// As text, in hexadecimal and in base64.
	for _, spelling := range []string{"51ecre7", "3531656372", "MHg1MWVjcmU3"} {
		if strings.Contains(string(told)+c.log.String()+files, spelling) {
			t.Errorf("the key shows as %s", spelling)
		}
	}

	if _, err := strongswan.HandBack(t.Context(), c.settings.RunPath, c.options.Store, id(1), plan.RouterNamespace(id(1))); err != nil {
		t.Fatal(err)
	}
	conns := swanctl(t, c.folder(1), "--list-conns --raw")
	if strings.Count(conns, "list-conn event") != 1 || !strings.Contains(conns, "leftupdown=/bin/false") {
		t.Errorf("ipsec.conf does not give one connection with the whole id:\n%s", conns)
	}
	stockCommand(t, filepath.Join(c.settings.ConfigBaseDir, string(id(1))), 1, "stop")
	if sockets := inRouter(1).Sh(t, "ss -Hlun sport 500"); sockets != "" {
		t.Errorf("the stock agent cannot end charon: %s", sockets)
	}
}

func TestNoRouterForwardsWhileTheListingOfItsVPNIsAwaited(t *testing.T) {
	c := newVPNCloud(t, 2)
	delete(c.routers, id(2))
	c.start()
	connection := end(2, 1)
	c.change(func() { c.connections[connection.ID], c.listingErr = connection, neutron.ErrTimeout })
	c.put(c.agent, vpnRouter(2))
	c.awaitError(2, "does not list its VPN services")
	if exists(plan.RouterNamespace(id(2)))() {
		t.Fatal("the router was built before its VPN was known")
	}
	c.change(func() { c.listingErr = nil })
	c.await(neutron.VPNDown, connection)

	// Its rules are put back without the server too.
	c.stop()
	inRouter(2).Sh(t, "iptables -F")
	c.options.Extensions = c.extensions()
	c.agent, c.stop = startAlone(t, c.options)
	nettest.Eventually(t, "the rules are back", succeeds(inRouter(2), "iptables -S | grep -q 'd 10.1.0.0/24.*DROP'"))
	c.mustBeCut(2, 1)
}

func TestAComputeHostKeepsItsWayToATunnelWhileTheServerRefusesTheListing(t *testing.T) {
	c := newVPNCloud(t, 0)
	c.options.Mode = DVR
	router := twoSubnets(true).routers[id(1)]
	router.GatewayPortHost = "elsewhere"
	c.routers[id(1)] = router
	c.start()
	connection := end(1, 2)
	connection.LocalCIDRs = []netip.Prefix{prefix("10.0.0.0/24")}
	c.change(func() { c.connections[connection.ID] = connection })
	c.agent.Notify(neutron.VPNChanged{RouterID: id(1)})
	leadsToTunnel := succeeds(inRouter(1), "ip rule | grep -q 'from 10.0.0.0/24 to 10.2.0.0/24'")
	nettest.Eventually(t, "the peer's subnet is reached by the SNAT host", leadsToTunnel)

	c.stop()
	c.change(func() { c.listingErr = errors.New("KeyError") })
	c.options.Extensions = c.extensions()
	c.agent, c.stop = startAlone(t, c.options)
	c.agent.Notify(neutron.ResyncNeeded{})
	c.awaitError(1, "KeyError")
	if !leadsToTunnel() {
		t.Error("floating IPs send to the peer's subnet in clear text")
	}
}
