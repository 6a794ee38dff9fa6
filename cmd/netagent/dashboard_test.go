package main

import (
	"testing"

	"netagent/internal/nettest"
	"netagent/internal/promtest"
)

func TestPrometheusAnswersTheDashboardAndRaisesAnAlert(t *testing.T) {
	_, stopNova := mockNova(t, "")
	c := newFullCloud(t, withMetrics, "OS_DEFAULT__DNSMASQ_DNS_SERVERS="+gatewayAddress)
	mockUpstream(t, c.outside, gatewayAddress)
	prometheus := promtest.Start(t, "../../etc", metricsAddress)
	repeat(t, c.web, "dig @"+serverAddress+" example.org; curl -s http://169.254.169.254/; busybox udhcpc -i eth0 -f -n -q -t 1 -T 1 -s /bin/true")
	awaitData := func(query string) {
		nettest.Eventually(t, "Prometheus has data for "+query, func() bool { _, err := prometheus.Query(query); return err == nil })
	}
	for _, query := range prometheus.DashboardQueries(t) {
		if !promtest.NeedsNeutron.MatchString(query) {
			awaitData(query)
		}
	}
	awaitData(`netagent_resource_info{kind="router",name="router",project="standalone"}`)
	stopNova()
	awaitData(`ALERTS{alertname="NetagentMetadataFailing"}`)
}
