package rpc

import (
	"encoding/json"
	"errors"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"netagent/internal/logtest"
	"netagent/internal/nettest"
	"netagent/internal/rabbittest"
	"netagent/internal/tasktest"
	"netagent/pkg/neutron"
	"netagent/pkg/rpcclient"
)

func reportServer(t *testing.T, handler rpcclient.Handler) *rpcclient.Client {
	server := newClient(t)
	server.Serve(rpcclient.Target{Topic: reportsTopic}, rpcclient.Endpoint{Methods: map[string]rpcclient.Handler{"report_state": handler}})
	connect(t, server)
	return server
}

func TestReportsAreThoseThatTheServerAccepted(t *testing.T) {
	varying := regexp.MustCompile(`"uuid":"[-0-9a-f]{36}"|"time":"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}"`)
	want, got := make(map[string]bool), make(map[string]bool)
	for _, e := range transcript("zed") {
		if e.Topic == reportsTopic {
			want[varying.ReplaceAllString(string(e.Args), "")] = true
		}
	}
	reports := make(chan string, 10)
	reportServer(t, func(args json.RawMessage) (any, error) { reports <- string(args); return "new", nil })
	client, options := newClient(t), AgentOptions{Host: "host1", AvailabilityZone: "nova"}
	for _, agent := range []*Agent{
		NewL3Agent(client, options, []string{"port_forwarding", "conntrack_helper", "ndp_proxy", "fip_qos"}, func() L3Configurations {
			return L3Configurations{AgentMode: "dvr_snat", HandleInternalOnlyRouters: true}
		}),
		NewDHCPAgent(client, options, func() DHCPConfigurations { return DHCPConfigurations{} }),
		NewMetadataAgent(client, options, func() MetadataConfigurations { return MetadataConfigurations{} }),
	} {
		tasktest.Background(t, agent.Run)
	}
	connect(t, client)
	for range 3 {
		got[varying.ReplaceAllString(tasktest.Receive(t, reports), "")] = true
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

// reportRig is a DHCP agent whose every report waits for the test's verdict.
type reportRig struct {
	*testing.T
	client   *rpcclient.Client
	agent    *Agent
	log      logtest.Log
	reasons  chan string
	reports  chan string
	verdicts chan any
}

func newReportRig(t *testing.T, interval time.Duration) *reportRig {
	r := &reportRig{T: t, client: newClient(t), reasons: make(chan string, 10), reports: make(chan string), verdicts: make(chan any)}
	r.agent = NewDHCPAgent(r.client, AgentOptions{
		Host: t.Name(), ReportInterval: interval, Logger: r.log.Logger(),
		Notify: func(n neutron.Notice) { r.reasons <- n.(neutron.ResyncNeeded).Reason },
	}, func() DHCPConfigurations { return DHCPConfigurations{} })
	connect(t, r.client)
	tasktest.Background(t, r.agent.Run)
	return r
}

func (r *reportRig) startServer() *rpcclient.Client {
	return reportServer(r.T, func(args json.RawMessage) (any, error) {
		select {
		case r.reports <- string(args):
		case <-r.Context().Done():
		}
		select {
		case verdict := <-r.verdicts:
			err, _ := verdict.(error)
			return verdict, err
		case <-r.Context().Done():
			return nil, nil
		}
	})
}

// answer gives the next report its verdict. By then any resync that earlier verdicts caused has been announced.
func (r *reportRig) answer(verdict any, wantStarting bool) {
	r.Helper()
	if report := tasktest.Receive(r.T, r.reports); strings.Contains(report, "start_flag") != wantStarting {
		r.Errorf("the start flag is wrong in %s", report)
	}
	if len(r.reasons) != 0 {
		r.Errorf("a needless resync: %s", <-r.reasons)
	}
	r.verdicts <- verdict
}

func (r *reportRig) wantResync(reason string) {
	r.Helper()
	if got := tasktest.Receive(r.T, r.reasons); !strings.Contains(got, reason) {
		r.Errorf("resync because %q, want %q", got, reason)
	}
}

func TestResyncFollowsOnlyAnAcceptedReport(t *testing.T) {
	r := newReportRig(t, time.Hour)
	nettest.Eventually(t, "the report finds no server", func() bool { return errors.Is(r.agent.Status().Err, rpcclient.ErrNoRoute) })
	server := r.startServer()
	updated := rpcclient.Request{Target: rpcclient.Target{Topic: dhcpAgentTopic, Server: t.Name()}, Method: "agent_updated"}
	must(server.Call(t.Context(), updated))
	for _, refusal := range []any{nil, nil, errors.New("the database is down"), 7} {
		r.answer(refusal, true)
	}
	r.answer("new", true)
	r.wantResync("started")
	r.log.Want(t, 1, "no server listens")
	r.log.Want(t, 1, "compare the clocks")

	must(server.Call(t.Context(), updated))
	r.answer("alive", false)
	r.wantResync("admin state")

	must(rabbittest.Channel(t).QueueDelete(dhcpAgentTopic+"."+t.Name(), false, false, false))
	r.answer("alive", false)
	r.wantResync("reconnected")
	if status := r.agent.Status(); status.Err != nil || status.Accepted.IsZero() {
		t.Errorf("the status is %+v", status)
	}
}

func TestPeriodicReports(t *testing.T) {
	const interval = 200 * time.Millisecond
	r := newReportRig(t, interval)
	r.startServer()
	r.answer("alive", true)
	r.wantResync("started")
	r.answer("alive", false)
	r.answer("revived", false)
	r.wantResync("dead")
	r.answer("new", false)
	r.wantResync("forgotten")
	for since := time.Now(); time.Since(since) < 3*interval; {
		r.answer(errors.New("the database is down"), false)
	}
	r.answer("alive", false)
	r.wantResync("unreachable")
	r.answer("alive", false)
	r.answer("alive", false)
	r.log.Want(t, 1, "the database is down")
}

func TestOneLostReportCausesNoResync(t *testing.T) {
	agent := newAgent(nil, AgentOptions{ReportInterval: time.Minute}, agentState{}, nil)
	if reason := agent.reasonToResync(ReportStatus{Accepted: time.Now().Add(-2 * time.Minute), Err: neutron.ErrTimeout}, "alive"); reason != "" {
		t.Error(reason)
	}
}
