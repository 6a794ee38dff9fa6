package metrics

import (
	"cmp"

	"github.com/prometheus/client_golang/prometheus"

	"netagent/pkg/control"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/conntrack"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

type family struct {
	kind prometheus.ValueType
	desc *prometheus.Desc
}

func gauge(name, help string, labels ...string) family {
	return family{prometheus.GaugeValue, prometheus.NewDesc("netagent_"+name, help, labels, nil)}
}

func counter(name, help string, labels ...string) family {
	return family{prometheus.CounterValue, prometheus.NewDesc("netagent_"+name+"_total", help, labels, nil)}
}

var (
	buildInfo     = gauge("build_info", "The version, as a label.", "version")
	hostInDoubt   = gauge("host_in_doubt", "1 while the host name is not trusted, and nothing is changed.")
	stateWritable = gauge("state_writable", "1 if files under state_path can be written.")

	guestServicesUp       = gauge("guest_services_up", "1 while the process that serves guests runs.")
	guestServicesRestarts = counter("guest_services_restarts", "Times that it ended or hung, and was replaced.")

	brokerUp         = gauge("broker_up", "1 if RabbitMQ is connected and takes messages.")
	serverUp         = gauge("server_up", "1 if neutron-server accepted the latest state reports.")
	connections      = counter("broker_connections", "Connections made to RabbitMQ.")
	missingListeners = gauge("broker_missing_listeners", "Queues for notices that cannot be consumed.")
	badMessages      = counter("rpc_bad_messages", "Messages that were malformed, oversized or unknown.")

	syncReady    = gauge("sync_ready", "1 once a full sync has tried every resource.", "role")
	syncFailing  = gauge("sync_failing", "1 while the server gives a full sync no complete answer.", "role")
	syncFinished = gauge("sync_finished_timestamp_seconds", "When the latest full sync ended.", "role")
	syncLag      = gauge("sync_lag_seconds", "How long the oldest queued change has waited.", "role")
	queueDepth   = gauge("queue_depth", "Resources that wait for a worker.", "role")
	resources    = gauge("resources", "Routers or networks, by state.", "role", "state")
	resourceInfo = gauge("resource_info", "The name and the project of a router or network, as labels.", "kind", "id", "name", "project")
	repairs      = counter("repairs", "Passes that undid someone else's change to the host.", "role")
	requests     = counter("requests", "Guests' DHCP, DNS and metadata requests, by how they ended.", "role", "service", "result")
	overloaded   = gauge("overloaded", "1 for a router or network whose guests met a limit in the last minute.", "role", "service", "kind", "id")

	drained      = gauge("drained", "1 while the host stays out of its HA routers' elections.")
	drainStaying = gauge("drain_staying_routers", "Routers whose traffic still passes the drained host.")

	haActive        = gauge("router_ha_active", "1 if the HA router is active on this host.", "router")
	services        = gauge("router_service", "1 for each firewall group, firewall log and VPN connection of a router.", "router", "kind", "id", "status")
	flows           = gauge("router_conntrack_entries", "Tracked connections.", "router", "namespace")
	flowLimit       = gauge("router_conntrack_limit", "The most connections that the namespace can track.", "router", "namespace")
	receivedBytes   = counter("router_receive_bytes", "Bytes that entered the router by a device.", "router", "device")
	sentBytes       = counter("router_transmit_bytes", "Bytes that left it.", "router", "device")
	receivedPackets = counter("router_receive_packets", "Packets that entered the router by a device.", "router", "device")
	sentPackets     = counter("router_transmit_packets", "Packets that left it.", "router", "device")
)

type collector struct {
	status func() control.Status
	health Health
}

// Describe names nothing ahead, which client_golang allows for: the set of series follows the routers.
func (collector) Describe(chan<- *prometheus.Desc) {}

type scrape chan<- prometheus.Metric

func (s scrape) add(f family, value float64, labels ...string) {
	metric, err := prometheus.NewConstMetric(f.desc, f.kind, value, labels...)
	if err != nil {
		metric = prometheus.NewInvalidMetric(f.desc, err)
	}
	s <- metric
}

func oneIf(holds bool) float64 {
	if holds {
		return 1
	}
	return 0
}

func (c collector) Collect(out chan<- prometheus.Metric) {
	s, status := scrape(out), c.status()
	s.add(buildInfo, 1, status.Version)
	s.add(hostInDoubt, oneIf(status.HostDoubt != ""))
	s.add(stateWritable, oneIf(status.StateError == ""))
	s.add(guestServicesUp, oneIf(status.GuestServices.PID != 0))
	s.add(guestServicesRestarts, float64(status.GuestServices.Restarts))
	if broker := status.Broker; broker != nil {
		s.add(brokerUp, oneIf(broker.Error == ""))
		s.add(serverUp, oneIf(broker.Error == "" && broker.ServerError == ""))
		s.add(connections, float64(broker.Connections))
		s.add(missingListeners, float64(len(broker.MissingListeners)))
		s.add(badMessages, float64(broker.BadMessages))
	}
	s.outcomes("metadata", status.Metadata)
	s.overloads("metadata", status.MetadataOverloads)
	for _, role := range status.Roles {
		s.role(role)
	}
	s.names(status.Roles)
	s.health(c.health, status.Roles)
}

func (s scrape) outcomes(role string, outcomes []inspect.Outcome) {
	for _, outcome := range outcomes {
		s.add(requests, float64(outcome.Count), role, outcome.Service, outcome.Result)
	}
}

// overloads leaves the guest out, since a tenant could make up labels without end.
func (s scrape) overloads(role string, overloads []inspect.Overload) {
	for _, overload := range overloads {
		s.add(overloaded, 1, role, overload.Service, overload.Kind, string(overload.ID))
	}
}

func (s scrape) role(role inspect.RoleStatus) {
	s.add(syncReady, oneIf(role.Sync.Ready), role.Role)
	s.add(syncFailing, oneIf(role.Sync.Error != ""), role.Role)
	if !role.Sync.Finished.IsZero() {
		s.add(syncFinished, float64(role.Sync.Finished.Unix()), role.Role)
	}
	s.add(syncLag, role.LagSeconds, role.Role)
	s.add(queueDepth, float64(role.QueueDepth), role.Role)
	s.add(repairs, float64(role.Repairs), role.Role)
	s.outcomes(role.Role, role.Outcomes)
	s.overloads(role.Role, role.Overloads)
	if role.Role == "l3" {
		s.add(drained, oneIf(role.Drain != nil))
		s.add(drainStaying, float64(len(cmp.Or(role.Drain, new(inspect.Drain)).Staying)))
	}
	counts := control.CountStates(role)
	for _, state := range []inspect.State{inspect.Saved, inspect.Pending, inspect.OK, inspect.Failing} {
		s.add(resources, float64(counts[state]), role.Role, string(state))
	}
	for _, service := range role.Services {
		s.add(services, 1, string(service.RouterID), service.Kind, string(service.ID), service.Status)
	}
	for _, resource := range role.Resources {
		if resource.Kind == inspect.KindRouter {
			s.router(resource)
		}
	}
}

func (s scrape) router(router inspect.Resource) {
	id := string(router.ID)
	if router.HAState != "" {
		s.add(haActive, oneIf(router.HAState == string(neutron.HAActive)), id)
	}
	for _, kind := range []string{"qrouter", "snat"} {
		if err := namespace.IgnoreMissing(s.namespace(id, kind)); err != nil {
			s <- prometheus.NewInvalidMetric(flows.desc, err)
		}
	}
}

func (s scrape) namespace(router, kind string) error {
	ns := spec.Namespace(kind + "-" + router)
	usage, err := conntrack.UsageOf(ns)
	if err != nil {
		return err
	}
	s.add(flows, float64(usage.Entries), router, kind)
	s.add(flowLimit, float64(usage.Limit), router, kind)
	kernel, err := namespace.Netlink(ns)
	if err != nil {
		return err
	}
	defer kernel.Close()
	links, err := namespace.Links(kernel)
	for _, link := range links {
		if device, counted := link.Attrs().Name, link.Attrs().Statistics; device != "lo" && counted != nil {
			s.add(receivedBytes, float64(counted.RxBytes), router, device)
			s.add(sentBytes, float64(counted.TxBytes), router, device)
			s.add(receivedPackets, float64(counted.RxPackets), router, device)
			s.add(sentPackets, float64(counted.TxPackets), router, device)
		}
	}
	return err
}

// names lists a network once, though two roles may serve it.
func (s scrape) names(roles []inspect.RoleStatus) {
	listed := map[neutron.ID]bool{}
	for _, role := range roles {
		for _, resource := range role.Resources {
			if !listed[resource.ID] {
				s.add(resourceInfo, 1, resource.Kind, string(resource.ID), resource.Name, resource.ProjectID)
			}
			listed[resource.ID] = true
		}
	}
}
