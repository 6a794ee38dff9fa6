package dhcp

import (
	"context"
	"fmt"
	"testing"
	"time"

	"netagent/internal/nettest"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// distributedRig is a compute host, with one router's interface on one network.
type distributedRig struct {
	*rig
	service    *Distributed
	network    neutron.Network
	router     neutron.ID
	interfaces []neutron.RouterPort
	// database is Open vSwitch's, which only says which MACs are this host's. Packets take a Linux bridge.
	database string
}

func newDistributedRig(t testing.TB) *distributedRig {
	r := &distributedRig{rig: newRig(t, Native), network: newNetwork("10.0.0.0/24"), router: newID()}
	gateway, central := newPort(r.network, "10.0.0.1"), newPort(r.network, "10.0.0.2")
	gateway.DeviceOwner, central.DeviceOwner = neutron.OwnerDistributedInterface, neutron.OwnerDHCP
	r.server.put(r.network, gateway, central)
	r.interfaces = []neutron.RouterPort{{Port: gateway}}

	folder := t.TempDir()
	r.database = "unix:" + folder + "/db.sock"
	box.Sh(t, "ovsdb-tool create %s/conf.db /usr/share/openvswitch/vswitch.ovsschema", folder)
	box.Start(t, "OVS_RUNDIR=%[1]s exec ovsdb-server %[1]s/conf.db --remote=p%[2]s", folder, r.database)
	r.vsctl("init -- add-br br-int")

	routerHost, own := r.options().Host, segment{subnets: r.network.Subnets, port: &gateway}
	_, err := routerHost.Apply(t.Context(), spec.Plan{Namespace: r.namespace(), Links: []spec.Link{{
		Name: gateway.ID.Device("qr-"), MAC: gateway.MAC, MTU: r.network.MTU, Addresses: own.addresses(),
		Port: &spec.Port{ID: string(gateway.ID), NetworkID: string(r.network.ID)},
	}}})
	check(t, err)
	t.Cleanup(func() { _, _ = routerHost.Remove(context.Background(), r.namespace()) })
	return r
}

func (r *distributedRig) namespace() spec.Namespace { return spec.Namespace("qrouter-" + r.router) }

func (r *distributedRig) vsctl(commands string) {
	box.Sh(r.t, "ovs-vsctl --retry --timeout=60 --no-wait --db=%s %s", r.database, commands)
}

func (r *distributedRig) plug(p neutron.Port) {
	r.vsctl(fmt.Sprintf(`add-port br-int %[1]s -- set interface %[1]s external_ids:iface-id=%[2]s 'external_ids:attached-mac="%[3]s"'`,
		p.ID.Device("tap"), p.ID, p.MAC))
}

func (r *distributedRig) unplug(p neutron.Port) { r.vsctl("del-port " + p.ID.Device("tap")) }

func (r *distributedRig) start() {
	r.restartMonitor()
	options := r.options()
	options.Host = netutil.NewHost(netutil.Options{
		Driver: netutil.OpenVSwitch, Bridge: "br-int", OVSDB: r.database, OVSDBTimeout: 10 * time.Second, Logger: options.Logger,
	})
	r.service = NewDistributed(options)
	r.run(r.service.Run, options.Host.Run)
}

func (r *distributedRig) settle() {
	r.t.Helper()
	nettest.Eventually(r.t, "the service rests", func() bool { return r.service.Status().QueueDepth == 0 })
}

func TestDistributed(t *testing.T) {
	r := newDistributedRig(t)
	network, router, interfaces := r.network, r.router, r.interfaces
	local, remote := newPort(network, "10.0.0.50"), newPort(network, "10.0.0.51")
	r.server.put(network, local, remote)
	here, elsewhere := newGuest(t, local), newGuest(t, remote)
	r.plug(local)

	r.start()
	d := r.service
	d.SetInterfaces(router, interfaces)
	lease := here.boot("10.0.0.50")
	equal(t, "the server", lease["serverid"], "10.0.0.1")
	equal(t, "the resolver", lease["dns"], "10.0.0.2")
	equal(t, "the routes", lease["staticroutes"], "169.254.169.254/32 10.0.0.1 0.0.0.0/0 10.0.0.1")
	equal(t, "the lease of another host's guest", elsewhere.ask(1)["ip"], "")
	wantFinding(t, d.Explain(t.Context(), inspect.Subject{MAC: remote.MAC}), true, "not plugged in here")
	d.SetInterfaces(router, interfaces)
	r.settle()
	equal(t, "the fetches", r.server.count("fetch"), 1)

	local.FixedIPs = newPort(network, "10.0.0.60").FixedIPs
	r.server.put(network, local)
	d.Notify(neutron.PortTouched{ID: local.ID, NetworkID: network.ID})
	nettest.Eventually(t, "the new address is leased", func() bool { return here.ask(1)["ip"] == "10.0.0.60" })

	r.settle()
	d.Notify(neutron.ResyncNeeded{})
	nettest.Eventually(t, "a full sync ends", func() bool { return d.Status().Sync.Ready })
	r.settle()
	equal(t, "the fetches after a full sync", r.server.count("fetch"), 3)

	r.server.hang("fetch")
	d.Notify(neutron.NetworkTouched{ID: network.ID})
	nettest.Eventually(t, "a fetch hangs", func() bool { return r.server.count("fetch") == 4 })
	d.SetInterfaces(router, append(interfaces, neutron.RouterPort{Port: newPort(network, "10.0.0.3")}))
	nettest.Eventually(t, "sockets are seen to meanwhile", func() bool { return d.Status().Resources[0].State == inspect.Failing })
	d.SetInterfaces(router, interfaces)
	nettest.Eventually(t, "only the fetch is left", func() bool { return d.Status().QueueDepth == 1 })

	r.settings.ForceMetadata = true
	r.release()
	r.start()
	d = r.service
	equal(t, "the routes with force_metadata", here.boot("10.0.0.60")["staticroutes"], "169.254.169.254/32 10.0.0.2 0.0.0.0/0 10.0.0.1")
	equal(t, "the fetches after a restart with no server", r.server.count("fetch"), 4)

	d.SetInterfaces(router, nil)
	r.settle()
	equal(t, "the lease without a router", here.ask(1)["ip"], "")
	r.stop()
	equal(t, "the saved state", box.Sh(t, "find %s -name '*.json'", r.statePath), "")
}

func TestDistributedFollowsAMachinesPlug(t *testing.T) {
	r := newDistributedRig(t)
	staying, moving := newPort(r.network, "10.0.0.50"), newPort(r.network, "10.0.0.51")
	r.server.put(r.network, staying, moving)
	neighbour, machine := newGuest(t, staying), newGuest(t, moving)
	r.plug(staying)
	r.start()
	r.service.SetInterfaces(r.router, r.interfaces)
	neighbour.boot("10.0.0.50")
	equal(t, "the lease before the machine comes", machine.ask(1)["ip"], "")

	for range 2 {
		r.plug(moving)
		machine.boot("10.0.0.51")
		r.unplug(moving)
		nettest.Eventually(t, "the machine that has left gets no lease", func() bool { return machine.ask(1)["ip"] == "" })
		wantFinding(t, r.service.Explain(t.Context(), inspect.Subject{MAC: moving.MAC}), true, "not plugged in here")
		neighbour.boot("10.0.0.50")
	}
	equal(t, "the fetches", r.server.count("fetch"), 1)

	// The earlier process knows nothing of a plug during the stop.
	r.stop()
	neighbour.boot("10.0.0.50")
	r.plug(moving)
	r.start()
	r.service.SetInterfaces(r.router, r.interfaces)
	machine.boot("10.0.0.51")
}

func TestDistributedLetsGoOfARouterThatWentDuringAStop(t *testing.T) {
	r := newDistributedRig(t)
	sockets := func() string { return nettest.Place(r.namespace()).Sh(t, "ss -Hlnu; ss -H0") }
	r.start()
	r.service.SetInterfaces(r.router, r.interfaces)
	r.settle()
	earlier := r.guests.Status().PID
	r.stop()
	equal(t, "the sockets' presence during the stop", sockets() != "", true)

	r.start()
	nettest.Eventually(t, "saved state is read", func() bool { return len(r.service.Status().Resources) == 1 })
	r.service.SetInterfaces(r.router, nil)
	nettest.Eventually(t, "the sockets are closed", func() bool { return sockets() == "" })
	awaitEnd(t, earlier)
}

func (r *distributedRig) push(p neutron.Port) {
	r.service.Notify(neutron.PortTouched{ID: p.ID, NetworkID: p.NetworkID, Port: &p})
	r.settle()
}

func TestDistributedTakesAPushedPortWithoutAFetch(t *testing.T) {
	r := newDistributedRig(t)
	first := newPort(r.network, "10.0.0.50")
	g := newGuest(t, first)
	r.plug(first)
	r.start()
	r.service.SetInterfaces(r.router, r.interfaces)
	r.settle()
	nettest.Eventually(t, "the plug is known", func() bool { return r.service.options.Host.Plugged(first.MAC) })
	r.push(first)
	g.boot("10.0.0.50")

	second := first
	second.RevisionNumber++
	second.FixedIPs = newPort(r.network, "10.0.0.60").FixedIPs
	r.push(second)
	r.push(first)
	g.boot("10.0.0.60")
	equal(t, "the fetches", r.server.count("fetch"), 1)

	r.release()
	r.start()
	g.boot("10.0.0.60")
	r.server.put(r.network, second)
	r.service.SetInterfaces(r.router, r.interfaces)
	r.settle()
	r.server.edit(func() { delete(r.server.ports, second.ID) })
	r.service.Notify(neutron.PortTouched{ID: second.ID})
	r.settle()
	equal(t, "the lease of a port that went", g.ask(1)["ip"], "")
	equal(t, "the fetches after a restart", r.server.count("fetch"), 2)

	r.push(second)
	nettest.Eventually(t, "a late push is checked", func() bool { return r.server.count("fetch") == 3 })
	equal(t, "the lease after a late push", g.ask(1)["ip"], "")

	r.network.Subnets = append(r.network.Subnets, newSubnet("10.0.1.0/24"))
	r.push(newPort(r.network, "10.0.1.50"))
	nettest.Eventually(t, "an unknown subnet is fetched", func() bool { return r.server.count("fetch") == 4 })
}
