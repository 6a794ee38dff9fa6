package metrics

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"netagent/internal/nettest"
	"netagent/pkg/control"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

func TestMain(m *testing.M) { nettest.Main(m) }

const (
	router     = "11111111-1111-4111-8111-111111111111"
	alertsPath = "../../../../etc/alerts.yaml"
)

type fixedHealth struct{}

func (fixedHealth) Checks() []inspect.Check {
	return []inspect.Check{
		{Kind: inspect.CheckMetadata}, {Kind: inspect.CheckDNS, Subject: "192.0.2.53:53", OK: true},
		{Kind: inspect.CheckGateway, Subject: "203.0.113.1", NetworkID: "public", ProjectID: "p"},
	}
}

func (fixedHealth) ActivePeers(routers []neutron.ID) map[neutron.ID]bool {
	active := map[neutron.ID]bool{}
	for _, id := range routers {
		active[id] = true
	}
	return active
}

// scrapeAll returns a page on which every family appears, with a real namespace behind the router.
func scrapeAll(t *testing.T) string {
	t.Helper()
	namespace := nettest.Place("qrouter-" + router)
	nettest.Place("").Sh(t, "ip netns add %s", namespace)
	defer nettest.Place("").Sh(t, "ip netns delete %s", namespace)
	guest := nettest.NewPlace(t)
	nettest.Join(t, namespace, "qr-1", guest, "eth0")
	namespace.Sh(t, "ip address add 10.0.0.1/24 dev qr-1; iptables -A INPUT -m conntrack --ctstate NEW")
	guest.Sh(t, "ip address add 10.0.0.2/24 dev eth0; ping -c1 -w30 -s1200 10.0.0.1")

	calls := NewCalls()
	calls.Observe("sync_routers", 200*time.Millisecond, nil)
	calls.Observe("report_state", time.Second, errors.New("no reply"))
	page := httptest.NewRecorder()
	Handler(func() control.Status {
		return control.Status{
			Version: "1", Broker: &control.Broker{Connected: true, ServerError: "no reply", Connections: 2},
			Metadata:          []inspect.Outcome{{Service: "metadata", Result: "answered", Count: 7}},
			MetadataOverloads: []inspect.Overload{{Service: "metadata", Kind: "router", ID: router}},
			Roles: []inspect.RoleStatus{{
				Role: "l3", Sync: inspect.Sync{Ready: true, Finished: time.Unix(1000, 0)}, QueueDepth: 3, LagSeconds: 1.5, Repairs: 4,
				Services: []inspect.Service{{Kind: "firewall_group", ID: "group", RouterID: router, Status: "ACTIVE"}},
				Resources: []inspect.Resource{
					{Kind: "router", ID: router, State: inspect.OK, HAState: "active", Label: inspect.NewLabel(`my "edge"`, "p")},
					{Kind: "router", ID: "without-a-namespace", State: inspect.Failing, HAState: "standby"},
				},
			}},
		}
	}, fixedHealth{}, calls).ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	return page.Body.String()
}

func TestValues(t *testing.T) {
	page := scrapeAll(t)
	for _, line := range []string{
		`broker_up 1`, `server_up 0`, `broker_connections_total 2`,
		`queue_depth{role="l3"} 3`, `sync_lag_seconds{role="l3"} 1.5`, `repairs_total{role="l3"} 4`,
		`resources{role="l3",state="failing"} 1`, `resources{role="l3",state="saved"} 0`,
		`requests_total{result="answered",role="metadata",service="metadata"} 7`,
		`overloaded{id="` + router + `",kind="router",role="metadata",service="metadata"} 1`,
		`rpc_errors_total{method="report_state"} 1`, `rpc_errors_total{method="sync_routers"} 0`,
		`rpc_duration_seconds_sum{method="sync_routers"} 0.2`,
		`router_ha_active{router="` + router + `"} 1`, `router_ha_active{router="without-a-namespace"} 0`,
		`router_ha_peer_active{router="without-a-namespace"} 1`, `metadata_up 0`, `dns_upstream_up{server="192.0.2.53:53"} 1`,
		`gateway_up{address="203.0.113.1",network="public",project="p"} 0`,
		`resource_info{id="` + router + `",kind="router",name="my \"edge\"",project="p"} 1`,
		`router_conntrack_entries{namespace="qrouter",router="` + router + `"} 1`,
	} {
		if !strings.Contains(page, "\nnetagent_"+line+"\n") {
			t.Errorf("no line netagent_%s", line)
		}
	}
	if !regexp.MustCompile(`netagent_router_receive_bytes_total\{device="qr-1",.*\} \d{4}\n`).MatchString(page) {
		t.Errorf("the ping is not counted in:\n%s", page)
	}
}

func TestTheManualAndTheAlertsNameOnlyRealMetrics(t *testing.T) {
	name := regexp.MustCompile(`netagent_[a-z_]+`)
	namesIn := func(path string) []string {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		return name.FindAllString(string(text), -1)
	}
	page, documented := scrapeAll(t), namesIn("../../../../docs/monitoring.md")
	for _, used := range slices.Concat(namesIn(alertsPath), namesIn("../../../../etc/dashboard.json"), documented) {
		if !slices.Contains(name.FindAllString(page, -1), used) {
			t.Errorf("there is no metric %s", used)
		}
	}
	for _, family := range regexp.MustCompile(`# TYPE (netagent_\w+)`).FindAllStringSubmatch(page, -1) {
		if !slices.Contains(documented, family[1]) {
			t.Errorf("docs/monitoring.md lacks %s", family[1])
		}
	}
}

func TestPromtoolAcceptsTheAlertsAndTheyFire(t *testing.T) {
	if _, err := exec.LookPath("promtool"); err != nil && os.Getenv("CI") == "" {
		t.Skip("this test needs promtool: run `make test`")
	}
	for _, args := range [][]string{{"check", "config", "../../../../etc/prometheus.yaml"}, {"test", "rules", "testdata/alerts_test.yaml"}} {
		if output, err := exec.Command("promtool", args...).CombinedOutput(); err != nil {
			t.Errorf("promtool %s: %v\n%s", args, err, output)
		}
	}
}

func TestHealthIsProgress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for want, status := range map[string]func() control.Status{
			"200 ok": func() control.Status { return control.Status{HostDoubt: "no restart would help"} },
			"503 l3: the work on " + router + " is stuck": func() control.Status {
				return control.Status{Roles: []inspect.RoleStatus{{Role: "l3", Stuck: []neutron.ID{router}}}}
			},
			"503 a role does not give its status": func() control.Status { <-t.Context().Done(); return control.Status{} },
		} {
			page := httptest.NewRecorder()
			Handler(status, nil, NewCalls()).ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/healthz", nil))
			if got := fmt.Sprint(page.Code, " ", page.Body); got != want+"\n" {
				t.Errorf("got %q, want %q", got, want)
			}
		}
	})
}
