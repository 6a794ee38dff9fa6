// Package promtest runs a real Prometheus on the samples in etc, in a test that is sealed.
package promtest

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

const (
	address      = "127.0.0.1:9090"
	sampleTarget = `"127.0.0.1:9698"`
)

// NeedsNeutron fits the queries for which a topology file gives no data. The end-to-end tests ask those.
var NeedsNeutron = regexp.MustCompile(`netagent_(server_up|rpc_|router_ha_)`)

// Prometheus scrapes until the test ends.
type Prometheus struct{ etc string }

func read(t testing.TB, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// Start uses the sample with other targets, and at a pace that a test can wait for.
func Start(t testing.TB, etc string, targets ...string) Prometheus {
	t.Helper()
	folder := t.TempDir()
	config := strings.NewReplacer(sampleTarget, `"`+strings.Join(targets, `", "`)+`"`, "30s", "2s").Replace(read(t, filepath.Join(etc, "prometheus.yaml")))
	for name, text := range map[string]string{
		"prometheus.yaml": config + "global: {evaluation_interval: 1s}\n", "alerts.yaml": read(t, filepath.Join(etc, "alerts.yaml")),
	} {
		if err := os.WriteFile(filepath.Join(folder, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	server := exec.Command("prometheus", "--config.file=prometheus.yaml", "--storage.tsdb.path=data", "--web.listen-address="+address,
		"--scrape.discovery-reload-interval=100ms")
	var log strings.Builder
	server.Dir, server.Stderr = folder, &log
	if err := server.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = server.Process.Kill()
		_ = server.Wait()
		if t.Failed() {
			t.Log("Prometheus's log:\n" + log.String())
		}
	})
	return Prometheus{etc}
}

// Query returns each series' labels. An answer without any is an error.
func (Prometheus) Query(query string) (series []map[string]string, _ error) {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.PostForm("http://"+address+"/api/v1/query", url.Values{"query": {query}})
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	var answer struct {
		Error string
		Data  struct {
			Result []struct{ Metric map[string]string }
		}
	}
	if err := json.NewDecoder(response.Body).Decode(&answer); err != nil {
		return nil, err
	}
	for _, result := range answer.Data.Result {
		series = append(series, result.Metric)
	}
	if len(series) == 0 {
		return nil, fmt.Errorf("no data for %s %s", query, answer.Error)
	}
	return series, nil
}

// DashboardQueries lists them all, as Grafana would send them for every host.
func (p Prometheus) DashboardQueries(t testing.TB) (queries []string) {
	t.Helper()
	var dashboard struct {
		Templating struct {
			List []struct{ Type, Query string }
		}
		Panels []struct{ Targets []struct{ Expr string } }
	}
	if err := json.Unmarshal([]byte(read(t, filepath.Join(p.etc, "dashboard.json"))), &dashboard); err != nil {
		t.Fatal(err)
	}
	for _, variable := range dashboard.Templating.List {
		if arguments, found := strings.CutPrefix(variable.Query, "label_values("); found {
			selector, label, _ := strings.Cut(strings.TrimSuffix(arguments, ")"), ", ")
			queries = append(queries, fmt.Sprintf(`%s,%s!=""}`, strings.TrimSuffix(selector, "}"), label))
		}
	}
	variables := strings.NewReplacer("$instance", ".*", "$__rate_interval", "1m")
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, variables.Replace(target.Expr))
		}
	}
	return queries
}
