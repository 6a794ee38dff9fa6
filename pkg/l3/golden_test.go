package l3

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"netagent/pkg/internal/plantest"
	"netagent/pkg/l3/ext/all"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
	"netagent/pkg/neutron/rpc"
	"netagent/pkg/rpcclient"
)

// The recording has a legacy router with every extension, and a distributed HA router, both on host1.
const (
	recordingPath       = "../neutron/rpc/testdata/2025.1.jsonl"
	recordedHost        = "host1"
	recordedLegacy      = neutron.ID("4295fa98-c21c-4aa2-9971-178213138ae0")
	recordedDistributed = neutron.ID("463638e2-1d51-47c7-9887-abe0b2747849")
)

// recording answers each call as a real server once did.
type recording []recordedCall

type recordedCall struct {
	Method string
	Args   recordedArguments
	Result json.RawMessage
}

// recordedArguments are those that tell the recorded calls of one method apart.
type recordedArguments struct {
	Routers []neutron.ID `json:"router_ids"`
	Type    string       `json:"resource_type"`
}

func loadRecording(t *testing.T) (calls recording) {
	text, err := os.ReadFile(recordingPath)
	if err != nil {
		t.Fatal(err)
	}
	for line := range bytes.Lines(text) {
		var call recordedCall
		if err := json.Unmarshal(line, &call); err != nil {
			t.Fatal(err)
		}
		calls = append(calls, call)
	}
	return calls
}

func (r recording) Call(_ context.Context, request rpcclient.Request) (json.RawMessage, error) {
	text, err := json.Marshal(request.Args)
	if err != nil {
		return nil, err
	}
	var args recordedArguments
	if err := json.Unmarshal(text, &args); err != nil {
		return nil, err
	}
	for _, call := range r {
		if call.Method == request.Method && call.Args.Type == args.Type && slices.Equal(call.Args.Routers, args.Routers) {
			return call.Result, nil
		}
	}
	return nil, fmt.Errorf("no call of %s with %s was recorded", request.Method, text)
}

// variant makes other kinds of router from the recorded ones.
type variant struct {
	neutron.L3Server
	edits []func(*neutron.Router)
}

func (v variant) Routers(ctx context.Context, ids []neutron.ID) (neutron.Batch[neutron.Router], error) {
	batch, err := v.L3Server.Routers(ctx, ids)
	for i := range batch.Items {
		for _, edit := range v.edits {
			edit(&batch.Items[i])
		}
	}
	return batch, err
}

// SubnetPorts moves the recorded ports to the distributed router's subnet, whose own were not recorded.
func (v variant) SubnetPorts(ctx context.Context, subnet neutron.ID) ([]neutron.Port, error) {
	ports, err := v.L3Server.SubnetPorts(ctx, subnet)
	move := func(address netip.Addr) netip.Addr { return netip.AddrFrom4([4]byte{10, 2, 0, address.As4()[3]}) }
	for i, port := range ports {
		ports[i].FixedIPs = []neutron.FixedIP{{SubnetID: subnet, Address: move(port.FixedIPs[0].Address)}}
		for j, pair := range port.AllowedAddressPairs {
			port.AllowedAddressPairs[j].Prefix = netip.PrefixFrom(move(pair.Prefix.Addr()), pair.Prefix.Bits())
		}
	}
	return ports, err
}

func withoutHA(r *neutron.Router)             { r.HA, r.VRID, r.HAInterface = false, 0, nil }
func withoutDistribution(r *neutron.Router)   { r.Distributed, r.SNATInterfaces = false, nil }
func withoutSNAT(r *neutron.Router)           { r.EnableSNAT = false }
func withoutGateway(r *neutron.Router)        { r.GatewayPort, r.FloatingIPs = nil, nil }
func withSNATElsewhere(r *neutron.Router)     { r.GatewayPortHost = "host2" }
func withCentralFloatingIP(r *neutron.Router) { r.FloatingIPs[0].SNATBound = true }

func withoutIPv6Interface(r *neutron.Router) { r.Interfaces = r.Interfaces[1:] }

func withoutIPv6Gateway(r *neutron.Router) {
	port := r.GatewayPort
	port.FixedIPs, port.Subnets, port.AddressScopes.IPv6 = port.FixedIPs[1:], port.Subnets[1:], ""
	for i := range r.Interfaces {
		r.Interfaces[i].AddressScopes.IPv6 = ""
	}
}

func withDelegation(r *neutron.Router) { r.Interfaces[0].Subnets[0].SubnetPoolID = "prefix_delegation" }

func withOneIPv4Scope(r *neutron.Router) {
	for _, port := range plan.ScopedPorts(r) {
		port.AddressScopes.IPv4 = id(700)
	}
	r.FloatingIPs[0].FixedScope = id(700)
}

func withOuterIPv4Scope(r *neutron.Router) { r.GatewayPort.AddressScopes.IPv4 = id(700) }

func withQoS(r *neutron.Router) {
	r.FloatingIPs[0].QoSPolicyID = "c3b3c3b8-1c01-4712-b95a-0e608d9e948e"
}

// TestGoldenPlans shows what each kind of router puts on a host. Run it with -update after a change that is meant.
func TestGoldenPlans(t *testing.T) {
	type edits = []func(*neutron.Router)
	for name, kind := range map[string]struct {
		router     neutron.ID
		edits      edits
		mode       Mode
		state      plan.State
		extensions []string
	}{
		"legacy":                 {router: recordedLegacy, edits: edits{withoutIPv6Interface, withoutIPv6Gateway}},
		"legacy-no-gateway":      {router: recordedLegacy, edits: edits{withoutGateway}},
		"legacy-no-snat":         {router: recordedLegacy, edits: edits{withoutSNAT, withOuterIPv4Scope}},
		"legacy-one-scope":       {router: recordedLegacy, edits: edits{withOneIPv4Scope}},
		"legacy-two-scopes":      {router: recordedLegacy, edits: edits{withOuterIPv4Scope}},
		"ipv6":                   {router: recordedLegacy},
		"ipv6-delegated":         {router: recordedLegacy, edits: edits{withoutIPv6Gateway, withDelegation}},
		"ipv6-link-local":        {router: recordedLegacy, edits: edits{withoutIPv6Gateway}},
		"extensions":             {router: recordedLegacy, edits: edits{withQoS}, extensions: all.Names()},
		"ha-active":              {router: recordedDistributed, edits: edits{withoutDistribution}, state: plan.Active},
		"ha-standby":             {router: recordedDistributed, edits: edits{withoutDistribution}, state: plan.Standby},
		"dvr-snat":               {router: recordedDistributed, edits: edits{withoutHA}, mode: DVRSNAT},
		"dvr-snat-central":       {router: recordedDistributed, edits: edits{withoutHA, withCentralFloatingIP}, mode: DVRSNAT},
		"dvr":                    {router: recordedDistributed, edits: edits{withoutHA, withSNATElsewhere}, mode: DVR},
		"dvr-one-scope":          {router: recordedDistributed, edits: edits{withoutHA, withSNATElsewhere, withOneIPv4Scope}, mode: DVR},
		"dvr-qos":                {router: recordedDistributed, edits: edits{withoutHA, withSNATElsewhere, withQoS}, mode: DVR, extensions: []string{"fip_qos"}},
		"dvr-no-external":        {router: recordedDistributed, edits: edits{withoutHA, withSNATElsewhere, withCentralFloatingIP}, mode: DVRNoExternal},
		"distributed-ha-active":  {router: recordedDistributed, mode: DVRSNAT, state: plan.Active},
		"distributed-ha-standby": {router: recordedDistributed, mode: DVRSNAT, state: plan.Standby},
	} {
		t.Run(name, func(t *testing.T) {
			server := rpc.NewL3Server(loadRecording(t), recordedHost, slog.New(slog.NewTextHandler(t.Output(), nil)))
			options := stockOptions(t, variant{server, kind.edits}, recordedHost)
			options.Mode = cmp.Or(kind.mode, Legacy)
			options.Extensions = enable(t, all.Extensions(all.Settings{}), kind.extensions, server)
			r, err := fetchNow(t.Context(), New(options), kind.router)
			if err != nil {
				t.Fatal(err)
			}
			last, settings := r.fetched.Load(), options.planSettings()
			settings.MetadataPort = options.MetadataPort
			resolved := resolveAfresh(last)
			resolved.State, resolved.Neighbours = kind.state, r.dvr.Neighbours()
			planned := plan.Build(last.router, settings, resolved, options.Extensions.Parts(last.router, last.objects)...)
			plantest.Golden(t, "testdata/plans/"+name+".golden", routerText(planned))
		})
	}
}

// resolveAfresh gives the numbers of a host's first router, without a look at the kernel.
func resolveAfresh(last *fetched) plan.Resolved {
	resolved := plan.Resolved{ScopeMarks: map[neutron.ID]uint32{}}
	for i, scope := range plan.Scopes(last.router) {
		resolved.ScopeMarks[scope] = plan.NoScopeMark + uint32(i+1)*plan.ScopeMarkStep
	}
	if last.agentGateway != nil {
		resolved.FIPLink = &plan.FIPLink{
			Port: last.agentGateway, Subnet: prefix("169.254.64.0/31"), RFPMAC: [6]byte{0: 2, 5: 1}, FPRMAC: [6]byte{0: 2, 5: 2},
			Priorities: map[netip.Addr]uint32{last.router.FloatingIPs[0].Address: plan.FirstPriority},
		}
	}
	return resolved
}

func routerText(planned *plan.Router) string {
	namespaces := planned.Namespaces()
	if share := planned.FIPShare; share != nil {
		namespaces = append(namespaces, new(plan.BuildFIPNamespace(share.Port, []*plan.FIPShare{share})))
	}
	var text strings.Builder
	for _, ns := range namespaces {
		text.WriteString(plantest.Text(ns) + "\n")
	}
	text.WriteString(plantest.Lines("floating IP", planned.FloatingIPs))
	text.WriteString(plantest.Lines("advert", planned.Adverts))
	text.WriteString(plantest.Lines("delegation", planned.Delegations))
	if planned.VRRP != nil {
		vrrp := *planned.VRRP
		vrrp.Addresses, vrrp.Routes = nil, nil
		// The golden files have this field under its earlier name.
		text.WriteString("VRRP " + strings.Replace(plantest.Fields(vrrp), "PrimaryVIP=", "Token=", 1) + "\n")
		text.WriteString(plantest.Lines("  address", planned.VRRP.Addresses))
		text.WriteString(plantest.Lines("  route", planned.VRRP.Routes))
	}
	return text.String()
}
