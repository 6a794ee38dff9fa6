//go:build e2e

package onehost

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	"gopkg.in/ini.v1"

	"netagent/internal/containertest"
	"netagent/pkg/rpcclient"
	"netagent/test/internal/kit"
)

func TestThreeContainersUnderTheStockNames(t *testing.T) {
	kit.BeyondStock(t)
	host := kit.Begin(t, kit.Netagent, kit.Native)
	kit.Nova(t)
	l3, dhcp, metadata := host.Containers(t, containertest.Container{})
	log := kit.Follow("host1-netagent")

	routed, isolated := kit.NewNetwork(t, "10.30.0.0/24"), kit.NewNetwork(t, "10.31.0.0/24")
	router := kit.NewRouter(t, kit.RouterKind{}, routed)
	guest, alone := kit.NewGuest(t, routed, host), kit.NewGuest(t, isolated, host)
	kit.Outside.Mirror(t)
	guest.Boot(t).AwaitReach(t, kit.OutsideAddress, router.Address)
	guest.Sh(t, "ip route replace %s via %s", kit.MetadataAddress.Addr(), routed.Gateway())
	guest.AwaitIdentified(t)
	alone.Boot(t).AwaitIdentified(t)

	probes := kit.Follow("host1-netagent")
	for _, c := range []*kit.Container{l3, dhcp, metadata} {
		kit.Check(t, c.Try("sh", "-c", containertest.HoldsConnection(c.Program, 5672)))
		c.Await(t, "diff")
	}
	probeQueues(t, host, "l3_agent", "dhcp_agent")
	probeMetadataSocket(t, host)
	for _, level := range []string{" WARNING ", " ERROR "} {
		kit.Check(t, kit.Expect(strings.Join(probes.Lines(level), "\n"), ""))
	}
	l3.Await(t, "check")

	// Forwarding goes on without the containers, and the rest returns with them.
	for _, c := range []*kit.Container{l3, dhcp, metadata} {
		c.Stop(t)
	}
	kit.Check(t, kit.Expect(strings.Join(host.Programs(t, "q"), " "), ""))
	guest.AwaitReach(t, kit.OutsideAddress, router.Address)
	for _, c := range []*kit.Container{l3, dhcp, metadata} {
		c.Start(t)
	}
	guest.AwaitLease(t)
	guest.AwaitIdentified(t)

	osloLine := regexp.MustCompile(`^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} \d+ (INFO|WARNING|ERROR) netagent\S* \[-\] \S`)
	for _, line := range log.Lines("") {
		if !osloLine.MatchString(line) {
			t.Errorf("not in oslo's format: %s", line)
		}
	}
	kit.Check(t, log.Says("INFO netagent.l3 [-] "))
}

// probeQueues calls the method that Helm's probes call, and looks for the words that they look for.
func probeQueues(t *testing.T, host kit.Host, topics ...string) {
	t.Helper()
	settings, err := ini.Load(kit.Path(host.Name, "neutron.conf"))
	kit.Check(t, err)
	client, err := rpcclient.New(rpcclient.Options{
		TransportURL: settings.Section("").Key("transport_url").String(), Exchange: "neutron", ResponseTimeout: time.Minute,
		LoginMethod: "PLAIN", FailoverStrategy: "round-robin", Logger: slog.New(slog.DiscardHandler),
	})
	kit.Check(t, err)
	go func() { _ = client.Run(t.Context()) }()
	for _, topic := range topics {
		var refusal *rpcclient.RemoteError
		kit.Await(t, topic+" answers", func() error {
			_, err := client.Call(t.Context(), rpcclient.Request{
				Target: rpcclient.Target{Topic: topic, Server: host.Name}, Method: "pod_health_probe_method_ignore_errors",
			})
			if errors.As(err, &refusal) {
				return nil
			}
			return errors.Join(errors.New("no refusal"), err)
		})
		if !strings.Contains(refusal.Message, "Endpoint does not support RPC method") {
			t.Errorf("%s answers %q", topic, refusal.Message)
		}
	}
}

// probeMetadataSocket sends what Helm's probes send.
func probeMetadataSocket(t *testing.T, host kit.Host) {
	t.Helper()
	request, err := http.NewRequest(http.MethodGet, "http://localhost/", nil)
	kit.Check(t, err)
	request.Header.Set("X-Forwarded-For", kit.MetadataAddress.Addr().String())
	request.Header.Set("X-Neutron-Router-ID", "pod-health-probe-check-ignore-errors")
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("unix", kit.Path(host.Name, "state", "metadata_proxy"))
	}}
	response, err := transport.RoundTrip(request)
	kit.Check(t, err)
	defer response.Body.Close()
	if response.StatusCode >= http.StatusInternalServerError {
		t.Error("the metadata socket answers", response.Status)
	}
}
