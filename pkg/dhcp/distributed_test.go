package dhcp

import (
	"context"
	"testing"
	"time"

	"netagent/internal/nettest"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

func TestDistributed(t *testing.T) {
	r, network, router := newRig(t, Native), newNetwork("10.0.0.0/24"), newID()
	gateway, central := newPort(network, "10.0.0.1"), newPort(network, "10.0.0.2")
	gateway.DeviceOwner, central.DeviceOwner = neutron.OwnerDistributedInterface, neutron.OwnerDHCP
	local, remote := newPort(network, "10.0.0.50"), newPort(network, "10.0.0.51")
	r.server.put(network, gateway, central, local, remote)
	here, elsewhere := newGuest(t, local), newGuest(t, remote)

	// Packets take a Linux bridge. Open vSwitch's database only says which MACs are this host's.
	database := t.TempDir()
	box.Sh(t, "ovsdb-tool create %s/conf.db /usr/share/openvswitch/vswitch.ovsschema", database)
	box.Start(t, "OVS_RUNDIR=%[1]s exec ovsdb-server %[1]s/conf.db --remote=punix:%[1]s/db.sock", database)
	box.Sh(t, "ovs-vsctl --retry --timeout=60 --no-wait --db=unix:%s/db.sock init -- add-br br-int -- add-port br-int vm "+
		`-- set interface vm external_ids:iface-id=%s 'external_ids:attached-mac="%s"'`, database, local.ID, local.MAC)
	routerHost, namespace := r.options().Host, spec.Namespace("qrouter-"+router)
	own := segment{subnets: network.Subnets, port: &gateway}
	_, err := routerHost.Apply(t.Context(), spec.Plan{Namespace: namespace, Links: []spec.Link{{
		Name: gateway.ID.Device("qr-"), MAC: gateway.MAC, MTU: network.MTU, Addresses: own.addresses(),
		Port: &spec.Port{ID: string(gateway.ID), NetworkID: string(network.ID)},
	}}})
	check(t, err)
	t.Cleanup(func() { _, _ = routerHost.Remove(context.Background(), namespace) })

	var d *Distributed
	start := func() {
		r.stop()
		options := r.options()
		options.Host = netutil.NewHost(netutil.Options{
			Driver: netutil.OpenVSwitch, Bridge: "br-int", OVSDB: "unix:" + database + "/db.sock", OVSDBTimeout: 10 * time.Second,
			Logger: options.Logger,
		})
		d = NewDistributed(options)
		r.run(d.Run, options.Host.Run)
	}
	rest := func() { nettest.Eventually(t, "the service rests", func() bool { return d.Status().QueueDepth == 0 }) }
	interfaces := []neutron.RouterPort{{Port: gateway}}

	start()
	d.SetInterfaces(router, interfaces)
	lease := here.boot("10.0.0.50")
	equal(t, "the server", lease["serverid"], "10.0.0.1")
	equal(t, "the resolver", lease["dns"], "10.0.0.2")
	equal(t, "the routes", lease["staticroutes"], "169.254.169.254/32 10.0.0.1 0.0.0.0/0 10.0.0.1")
	equal(t, "the lease of another host's guest", elsewhere.ask(1)["ip"], "")
	wantFinding(t, d.Explain(t.Context(), inspect.Subject{MAC: remote.MAC}), true, "not plugged in here")
	d.SetInterfaces(router, interfaces)
	rest()
	equal(t, "the fetches", r.server.count("fetch"), 1)

	local.FixedIPs = newPort(network, "10.0.0.60").FixedIPs
	r.server.put(network, local)
	d.Notify(neutron.PortTouched{ID: local.ID})
	nettest.Eventually(t, "the new address is leased", func() bool { return here.ask(1)["ip"] == "10.0.0.60" })

	rest()
	d.Notify(neutron.ResyncNeeded{})
	nettest.Eventually(t, "a full sync ends", func() bool { return d.Status().Sync.Ready })
	rest()
	equal(t, "the fetches after a full sync", r.server.count("fetch"), 3)

	r.server.hang("fetch")
	d.Notify(neutron.NetworkTouched{ID: network.ID})
	nettest.Eventually(t, "a fetch hangs", func() bool { return r.server.count("fetch") == 4 })
	d.SetInterfaces(router, append(interfaces, neutron.RouterPort{Port: newPort(network, "10.0.0.3")}))
	nettest.Eventually(t, "sockets are seen to meanwhile", func() bool { return d.Status().Resources[0].State == inspect.Failing })
	d.SetInterfaces(router, interfaces)
	nettest.Eventually(t, "only the fetch is left", func() bool { return d.Status().QueueDepth == 1 })

	r.settings.ForceMetadata = true
	start()
	equal(t, "the routes with force_metadata", here.boot("10.0.0.60")["staticroutes"], "169.254.169.254/32 10.0.0.2 0.0.0.0/0 10.0.0.1")
	equal(t, "the fetches after a restart with no server", r.server.count("fetch"), 4)

	d.SetInterfaces(router, nil)
	rest()
	equal(t, "the lease without a router", here.ask(1)["ip"], "")
	r.stop()
	equal(t, "the saved state", box.Sh(t, "find %s -name '*.json'", r.statePath), "")
}
