// Package metrics serves Prometheus metrics and health checks. Nearly all of it is read when it is asked for, so it
// costs nothing in between.
package metrics

import (
	"fmt"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	xnetutil "golang.org/x/net/netutil"
	"golang.org/x/sync/singleflight"

	"netagent/internal/panics"
	"netagent/pkg/control"
)

const (
	// Scrapes past this number are refused, since each one enters every router's namespace.
	concurrentScrapes = 3
	maxConnections    = 32
	// statusTimeout is ample, since a status waits only briefly for the guests' counters.
	statusTimeout = 5 * time.Second
)

// Limit keeps the listener's clients from using up the descriptors that tenants need.
func Limit(listener net.Listener) net.Listener {
	return xnetutil.LimitListener(listener, maxConnections)
}

// Calls records the RPC calls, which cannot be read afterwards.
type Calls struct {
	durations *prometheus.HistogramVec
	failures  *prometheus.CounterVec
}

// NewCalls returns an empty record.
func NewCalls() *Calls {
	return &Calls{
		durations: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name:    "netagent_rpc_duration_seconds",
			Help:    "Time from an RPC call to its answer or failure.",
			Buckets: []float64{.01, .03, .1, .3, 1, 3, 10, 30, 100},
		}, []string{"method"}),
		failures: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "netagent_rpc_errors_total",
			Help: "RPC calls that timed out, lost the broker or were answered with an error.",
		}, []string{"method"}),
	}
}

// Observe records one call.
func (c *Calls) Observe(method string, took time.Duration, err error) {
	c.durations.WithLabelValues(method).Observe(took.Seconds())
	// The series must exist at zero, or rate() would miss the first error.
	if failures := c.failures.WithLabelValues(method); err != nil {
		failures.Inc()
	}
}

// Handler serves /metrics, /healthz and /readyz.
func Handler(status func() control.Status, health Health, calls *Calls) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(
		collector{status, health}, calls.durations, calls.failures,
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
	)
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{
		MaxRequestsInFlight: concurrentScrapes,
		ErrorHandling:       promhttp.ContinueOnError,
		// A compressor takes a megabyte.
		DisableCompression: true,
	}))
	// Health is only that every role makes progress: a restart would not mend a broker or a router.
	var inFlight singleflight.Group
	probe := func(reasonsOf func(control.Status) []string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			reasons := []string{"a role does not give its status"}
			// One question at a time, since a deadlocked role would keep each for ever.
			answer := inFlight.DoChan("", func() (any, error) {
				var now control.Status
				err := panics.Catch(func() error { now = status(); return nil })
				return now, err
			})
			select {
			case got := <-answer:
				if got.Err == nil {
					reasons = reasonsOf(got.Val.(control.Status))
				}
			case <-time.After(statusTimeout):
			}
			if len(reasons) > 0 {
				http.Error(w, strings.Join(reasons, "\n"), http.StatusServiceUnavailable)
				return
			}
			fmt.Fprintln(w, "ok")
		}
	}
	mux.Handle("GET /healthz", probe(control.Status.Unhealthy))
	mux.Handle("GET /readyz", probe(control.Status.Unready))
	return mux
}
