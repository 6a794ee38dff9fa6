package dhcp

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

func (f *fakeServer) PortBindings(_ context.Context, filter neutron.BindingFilter) (found []neutron.PortBinding, _ error) {
	f.edit(func() {
		for _, port := range f.ports {
			if port.DeviceOwner == filter.DeviceOwners[0] && port.BindingHost == filter.Host {
				found = append(found, neutron.PortBinding{ID: port.ID, NetworkID: port.NetworkID})
			}
		}
	})
	return found, nil
}

func TestAForecastNamesEachFateAndOnlyReads(t *testing.T) {
	r := newRig(t, Dnsmasq)
	kept, moved, deleted, lost := newNetwork("10.0.1.0/24"), newNetwork("10.0.2.0/24"), newNetwork("10.0.3.0/24"), newNetwork("10.0.4.0/24")
	for _, network := range []neutron.Network{kept, moved, deleted, lost} {
		r.server.put(network)
	}
	r.start()
	r.settle()
	r.stop()
	reserved := r.server.dhcpPorts(moved.ID)[0]
	reserved.DeviceID = neutron.ReservedDHCPPort
	r.server.put(moved, reserved)
	r.server.edit(func() {
		delete(r.server.networks, deleted.ID)
		clear(r.server.calls)
	})
	host := nettest.Place("")
	host.Sh(t, "ip netns delete %s", namespaceOf(lost.ID))
	everything := func() string { return host.Sh(t, "find /run -printf '%%p %%T@\n'; pgrep dnsmasq") }
	before := everything()

	for driver, keptChanges := range map[Driver]string{Dnsmasq: "[]", Native: "remove process dnsmasq"} {
		options := r.options()
		options.Driver = driver
		options.Store = state.OpenReadOnly(r.statePath, testHost, options.Logger)
		forecasts, err := Forecast(t.Context(), options, r.server)
		check(t, err)
		want := [][]string{
			{"adopt", string(kept.ID), keptChanges},
			{"remove", string(moved.ID), "remove process dnsmasq", "remove namespace"},
			{"remove", string(deleted.ID), "remove process dnsmasq", "remove namespace"},
			{"build", string(lost.ID), "add namespace"},
		}
		if len(forecasts) != len(want) {
			t.Fatalf("%s: %v", driver, forecasts)
		}
		for i, words := range want {
			for _, word := range words {
				if !strings.Contains(fmt.Sprint(forecasts[i]), word) {
					t.Errorf("%s: %q is not in %v", driver, word, forecasts[i])
				}
			}
		}
	}
	equal(t, "the host", everything(), before)
	r.server.edit(func() { equal(t, "the kinds of call", len(r.server.calls), 1) })
}
