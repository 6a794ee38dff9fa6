package l3

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"netagent/internal/nettest"
	"netagent/pkg/inspect"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/ext/all"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/neutron/rpc"
	"netagent/pkg/rpcclient"
	"netagent/pkg/state"
)

type bindings []neutron.PortBinding

func (known bindings) PortBindings(_ context.Context, filter neutron.BindingFilter) ([]neutron.PortBinding, error) {
	return slices.DeleteFunc(slices.Clone(known), func(port neutron.PortBinding) bool {
		return !slices.Contains(filter.DeviceOwners, port.DeviceOwner) || filter.Host != "" && port.Host != filter.Host ||
			filter.DeviceIDs != nil && !slices.Contains(filter.DeviceIDs, neutron.ID(port.DeviceID)) ||
			filter.NetworkIDs != nil && !slices.Contains(filter.NetworkIDs, port.NetworkID)
	}), nil
}

func bound(router int, owner, host string) neutron.PortBinding {
	return neutron.PortBinding{ID: id(router + 300), NetworkID: id(1), Subnets: []neutron.ID{id(2)}, DeviceID: string(id(router)), DeviceOwner: owner, Host: host, Bound: host != ""}
}

func failed(port neutron.PortBinding) neutron.PortBinding {
	port.Bound = false
	return port
}

func TestNoRouterIsAskedForIfTheServerWouldBindItsPorts(t *testing.T) {
	const gateway, inner, vrrp, shared = neutron.OwnerRouterGateway, neutron.OwnerRouterInterface, neutron.OwnerRouterHAInterface, neutron.OwnerDistributedInterface
	elsewhere := bound(2, shared, "")
	elsewhere.Subnets = []neutron.ID{id(3)}
	for name, test := range map[string]struct {
		ports bindings
		want  string
	}{
		"bound here":                  {bindings{bound(1, gateway, thisHost), bound(1, inner, thisHost)}, "asked"},
		"without ports":               {nil, "asked"},
		"with a new port":             {bindings{bound(1, gateway, thisHost), bound(1, inner, "")}, "risky"},
		"with a failed port":          {bindings{failed(bound(1, gateway, thisHost))}, "risky"},
		"half moved":                  {bindings{bound(1, gateway, "other"), bound(1, inner, thisHost)}, "risky"},
		"bound in another case":       {bindings{bound(1, gateway, strings.ToUpper(thisHost))}, "risky"},
		"moved":                       {bindings{bound(1, gateway, "other")}, "moved"},
		"a standby":                   {bindings{bound(1, gateway, "other"), bound(1, vrrp, thisHost), bound(1, vrrp, "")}, "asked"},
		"HA with no active host":      {bindings{bound(1, gateway, ""), bound(1, vrrp, thisHost)}, "risky"},
		"HA with a new port for here": {bindings{bound(1, gateway, "other"), bound(1, vrrp, "other"), bound(1, vrrp, "")}, "risky"},
		"HA with a failed port here":  {bindings{failed(bound(1, vrrp, thisHost))}, "risky"},
		"distributed":                 {bindings{bound(1, gateway, "other"), bound(1, shared, "")}, "asked"},
		"distributed with no SNAT":    {bindings{bound(1, gateway, ""), bound(1, shared, "")}, "risky"},
		"beside one that is not here": {bindings{bound(1, shared, ""), bound(2, shared, "")}, "risky"},
		"that one on another subnet":  {bindings{bound(1, shared, ""), elsewhere}, "asked"},
	} {
		s, err := takeSurvey(t.Context(), test.ports, thisHost, []neutron.ID{id(1)})
		if err != nil {
			t.Fatal(err)
		}
		s.plugged = func(router, _ neutron.ID) bool { return router == id(1) }
		got := "asked"
		if s.movedTo(id(1)) != "" {
			got = "moved"
		} else if s.risks()[id(1)] != "" {
			got = "risky"
		}
		if got != test.want {
			t.Errorf("%s: %s, want %s", name, got, test.want)
		}
	}
}

func forecastOf(t *testing.T, options hostOptions, ports bindings) (lines []string) {
	t.Helper()
	options.Store = state.OpenReadOnly(options.Store.Path(), thisHost, options.Logger)
	forecasts, err := Forecast(t.Context(), options.Options, ports)
	if err != nil {
		t.Fatal(err)
	}
	for _, forecast := range forecasts {
		var changes []string
		for _, change := range forecast.Changes {
			changes = append(changes, change.Change)
		}
		if forecast.Fate == inspect.Build {
			changes = changes[:1]
		}
		lines = append(lines, fmt.Sprintf("%s %.7s %s", forecast.Fate, forecast.ID, strings.Join(changes, "; ")))
	}
	return lines
}

func TestAForecastNamesEachFateAndChangesNothing(t *testing.T) {
	scoped := plainRouter(1)
	scoped.Interfaces[0].AddressScopes.IPv4 = id(800)
	server := newCloud(scoped, haPeer(2), plainRouter(3), plainRouter(4), plainRouter(5))
	options := haOptions(t, server)
	agent, stop := start(t, options)
	nettest.Eventually(t, "the HA router is active", shownAs(agent, 2, "active"))
	nettest.Eventually(t, "no pass is due", idle(agent))
	stop()
	options.release(t)

	ports := bindings{bound(3, neutron.OwnerRouterGateway, "other"), bound(4, neutron.OwnerRouterGateway, ""), bound(6, neutron.OwnerRouterGateway, thisHost)}
	var asked []neutron.ID
	server.change(func() {
		delete(server.routers, id(2))
		server.routers[id(6)] = plainRouter(6)
		server.invalid[id(5)] = errors.New("no MAC")
		server.intercept = func(ids []neutron.ID) error {
			asked = append(asked, ids...)
			return nil
		}
	})
	peerPlace(1).Sh(t, "ip route del default; rm -rf /run/netagent-firewall")
	everything := func() string {
		return box.Sh(t, "find /run %s -printf '%%p %%T@\n'; ip -n %s route; pgrep 'keepalived|conntrackd'", options.Store.Path(), peerPlace(1))
	}
	before := everything()
	want := []string{
		"adopt 0000001 add route 0.0.0.0/0 via 203.0.113.1 dev " + id(101).Device("qg-"),
		"remove 0000002 remove process keepalived; remove process conntrackd; remove namespace " + string(plan.RouterNamespace(id(2))),
		"remove 0000003 remove namespace " + string(plan.RouterNamespace(id(3))),
		"unknown 0000004 ", "unknown 0000005 ",
		"build 0000006 add namespace " + string(plan.RouterNamespace(id(6))),
	}
	if diff := cmp.Diff(want, forecastOf(t, options, ports)); diff != "" {
		t.Error(diff)
	}
	if diff := cmp.Diff([]neutron.ID{id(1), id(2), id(5), id(6)}, asked); diff != "" {
		t.Error("the routers asked for:", diff)
	}
	if diff := cmp.Diff(before, everything()); diff != "" {
		t.Error("the host has changed:", diff)
	}
}

func TestAForecastCreatesNoPortAndSweepsAnUnusedFIPNamespace(t *testing.T) {
	router := plainRouter(1)
	router.Distributed = true
	server := newCloud(router)
	options := newOptions(t, server)
	_, stop := start(t, options)
	stop()
	if got := forecastOf(t, options, nil); !strings.HasPrefix(got[0], "unknown 0000001") {
		t.Errorf("where the server would have to make a port: %q", got)
	}
	own, _ := server.AgentGatewayPort(t.Context(), "")
	router.AgentGatewayPorts = []neutron.RouterPort{*own}
	server.change(func() { server.routers[router.ID] = router })
	if diff := cmp.Diff([]string{"adopt 0000001 ", "adopt 0000384 "}, forecastOf(t, options, nil)); diff != "" {
		t.Error(diff)
	}
	server.change(func() { clear(server.routers) })
	if got := forecastOf(t, options, nil); got[1] != "remove 0000384 remove namespace "+string(plan.FIPNamespace(id(outerNetwork))) {
		t.Errorf("without its router: %q", got)
	}
}

// daemonRecorder is an extension that would start a process.
type daemonRecorder struct{ recorder }

func (r *daemonRecorder) Diff(_ context.Context, router ext.Router) ([]spec.Change, error) {
	if r.role.Store.WriteFile(r.role.Store.Path("file"), nil, 0o600) == nil {
		return nil, errors.New("the store takes writes")
	}
	return []spec.Change{spec.Added(spec.KindProcess, fmt.Sprint("for ", len(router.Objects), " object"))}, nil
}

func TestAForecastCoversExtensionsAndRunsNoneOfTheirWork(t *testing.T) {
	server := &cloudWithBlocks{cloud: newCloud(plainRouter(1)), blocks: []block{{id(701), id(1), prefix("198.51.100.1/32")}}}
	options := newOptions(t, server.cloud)
	_, stop := start(t, options)
	stop()
	extension := &daemonRecorder{recorder{blocklist: blocklist{server}}}
	list := ext.List{ext.Named("recorder", func(blockServer) ext.Extension { return extension })}
	options.Extensions = enable(t, list, list.Names(), server)
	got := forecastOf(t, options, nil)
	if len(got) != 1 || !strings.HasPrefix(got[0], "adopt") || !strings.Contains(got[0], "198.51.100.1/32") || !strings.HasSuffix(got[0], "add process for 1 object") {
		t.Errorf("the forecast is %q", got)
	}
	if _, applied := extension.applied.Load(id(1)); applied {
		t.Error("the extension was applied")
	}
}

// emptyCloud has nothing of any kind, and notes what it is asked.
type emptyCloud struct{ asked []string }

func (c *emptyCloud) Call(_ context.Context, request rpcclient.Request) (json.RawMessage, error) {
	c.asked = append(c.asked, request.Method)
	return json.RawMessage("[]"), nil
}

func TestEveryExtensionFetchesByCallsThatAPlanMayMake(t *testing.T) {
	var settings all.Settings
	settings.FWaaS.Enabled = true
	callsOf := func(name string, through func(rpc.Transport) rpc.Transport) []string {
		cloud := new(emptyCloud)
		server := rpc.NewL3Server(through(cloud), thisHost, nil)
		options := stockOptions(t, server, thisHost)
		options.Extensions = enable(t, all.Extensions(settings), []string{name}, server)
		router := plainRouter(1)
		router.GatewayQoSPolicyID = id(5)
		router.EnableNDPProxy = true
		_, _ = New(options).node.Extensions.Fetch(t.Context(), []*neutron.Router{&router}) // not every call answers with a list
		return cloud.asked
	}
	calls := 0
	for _, name := range all.Names() {
		made := callsOf(name, func(direct rpc.Transport) rpc.Transport { return direct })
		if allowed := callsOf(name, rpc.ReadOnly); !slices.Equal(made, allowed) {
			t.Errorf("%s calls %q, of which rpc.ReadOnly lets %q pass", name, made, allowed)
		}
		calls += len(made)
	}
	if calls < 5 {
		t.Errorf("only %d calls were made", calls)
	}
}
