package rpc

import (
	"context"
	"encoding/json"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"netagent/internal/tasktest"
	"netagent/pkg/neutron"
	"netagent/pkg/rpcclient"
)

// cannedAnswer answers every call alike.
type cannedAnswer string

func (c cannedAnswer) Call(context.Context, rpcclient.Request) (json.RawMessage, error) {
	return json.RawMessage(c), nil
}

func TestAReadOnlyServerGetsNoCallThatSchedulesOrCreates(t *testing.T) {
	const id = "00000001-0000-4000-8000-000000000000"
	routers, networks := NewL3Server(ReadOnly(cannedAnswer("[]")), "h", nil), NewDHCPServer(ReadOnly(cannedAnswer("[]")), "h", nil)
	_, listRouters := routers.RouterIDs(t.Context())
	_, gatewayPort := routers.AgentGatewayPort(t.Context(), id)
	_, listNetworks := networks.ActiveNetworks(t.Context())
	for i, err := range []error{listRouters, gatewayPort, listNetworks, routers.ResetHAPorts(t.Context()), networks.ReleaseDHCPPort(t.Context(), id, "d")} {
		if !errors.Is(err, ErrWouldWrite) || IsOutage(err) {
			t.Errorf("call %d: %v", i, err)
		}
	}
	if _, err := routers.SubnetPorts(t.Context(), id); err != nil {
		t.Error(err)
	}
}

func TestPortBindingsTellWhatIsBound(t *testing.T) {
	const id = "00000001-0000-4000-8000-000000000000"
	filter := neutron.BindingFilter{DeviceOwners: []string{neutron.OwnerDHCP}, Host: "h"}
	for vifType, bound := range map[string]bool{"ovs": true, "distributed": true, "unbound": false, "binding_failed": false} {
		answer := `[{"id":"` + id + `","network_id":"` + id + `","device_id":"d","device_owner":"o","binding:host_id":"h","binding:vif_type":"` + vifType +
			`","fixed_ips":[{"subnet_id":"` + id + `","ip_address":"10.0.0.1"}]}]`
		want := []neutron.PortBinding{{ID: id, NetworkID: id, DeviceID: "d", DeviceOwner: "o", Subnets: []neutron.ID{id}, Host: "h", Bound: bound}}
		if diff := cmp.Diff(want, must(NewSurvey(cannedAnswer(answer), "h", nil).PortBindings(t.Context(), filter))); diff != "" {
			t.Error(vifType, diff)
		}
	}
	for _, answer := range []string{`[{"id":"../x"}]`, `null`, `{}`} {
		if _, err := NewSurvey(cannedAnswer(answer), "h", nil).PortBindings(t.Context(), filter); err == nil {
			t.Errorf("%s is accepted", answer)
		}
	}
}

func TestAChangeOfReportingShowsAtOnce(t *testing.T) {
	r := newReportRig(t, time.Hour)
	r.startServer()
	r.answer("alive", true)
	r.wantResync("started")
	r.agent.SetReporting(time.Millisecond, true)
	for range 2 {
		if report := tasktest.Receive(t, r.reports); !strings.Contains(report, `"log_agent_heartbeats":true`) {
			t.Errorf("the report is %s", report)
		}
		r.verdicts <- "alive"
	}
}
