# Sample Prometheus alert rules. They expect a scrape job named netagent; docs/monitoring.md lists the metrics.
groups:
  - name: netagent
    rules:
      - alert: NetagentDown
        expr: up{job="netagent"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: netagent on {{ $labels.instance }} does not answer
          description: Forwarding, DHCP, DNS and router advertisements go on, but no change arrives and metadata is not answered.

      - alert: NetagentGuestServicesDown
        expr: netagent_guest_services_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The guest-services process on {{ $labels.instance }} does not start
          description: Native DHCP and DNS, router advertisements and metadata depend on it. `netagent status` names the cause.

      - alert: NetagentGuestServicesKeepEnding
        expr: increase(netagent_guest_services_restarts_total[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: The guest-services process on {{ $labels.instance }} keeps being replaced
          description: It crashes, hangs or is killed. See netagent's log, and the kernel's for a lack of memory.

      - alert: NetagentBrokerDown
        expr: netagent_broker_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: netagent on {{ $labels.instance }} cannot use RabbitMQ
          description: What exists is still served, but no change arrives. `netagent status` names the cause.

      - alert: NetagentNotSynced
        expr: netagent_sync_ready == 0 or netagent_sync_failing == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} role on {{ $labels.instance }} cannot finish a full sync
          description: "`netagent status` shows its progress and the server's error."

      - alert: NetagentNeedsAnOperator
        expr: netagent_host_in_doubt == 1 or netagent_state_writable == 0 or netagent_broker_missing_listeners > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: netagent on {{ $labels.instance }} doubts its host name, cannot write files or lacks a queue
          description: "`netagent status` says which, and what to do."

      - alert: NetagentLagging
        expr: netagent_sync_lag_seconds > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Changes wait over a minute for the {{ $labels.role }} role on {{ $labels.instance }}
          description: Compare with netagent_rpc_duration_seconds; a slow neutron-server is the usual cause.

      - alert: NetagentResourcesFailing
        expr: netagent_resources{state="failing"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} role on {{ $labels.instance }} has failing routers or networks
          description: "`netagent status` lists each with its error."

      - alert: NetagentRPCErrors
        expr: rate(netagent_rpc_errors_total[10m]) / rate(netagent_rpc_duration_seconds_count[10m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Most {{ $labels.method }} calls from {{ $labels.instance }} fail
          description: See netagent's log and neutron-server's.

      - alert: NetagentKeepsRepairing
        expr: increase(netagent_repairs_total[30m]) > 5
        labels: {severity: warning}
        annotations:
          summary: Something on {{ $labels.instance }} keeps undoing the {{ $labels.role }} role's work
          description: The log's "repaired" lines say what was changed.

      - alert: NetagentMetadataFailing
        expr: netagent_metadata_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Guests get no metadata from {{ $labels.instance }}
          description: New machines boot without their keys and user data. `netagent status` names the cause.

      - alert: NetagentDNSUpstreamDown
        expr: netagent_dns_upstream_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The DNS upstream {{ $labels.server }} does not answer {{ $labels.instance }}
          description: Guests cannot look up outside names, unless another upstream serves the same ones.

      - alert: NetagentGatewayDown
        expr: netagent_gateway_up{project=""} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The gateway {{ $labels.address }} does not answer the routers on {{ $labels.instance }}
          description: Check the gateway of external network {{ $labels.network }}, and this host's link to that network.

      - alert: NetagentProjectGatewayDown
        expr: netagent_gateway_up{project!=""} == 0
        for: 5m
        labels: {severity: info}
        annotations:
          summary: The gateway {{ $labels.address }} does not answer project {{ $labels.project }}'s routers on {{ $labels.instance }}
          description: No other project uses external network {{ $labels.network }} on this host, so it may be the project's own.

      - alert: NetagentHostConntrackNearlyFull
        expr: netagent_host_conntrack_entries / netagent_host_conntrack_limit > 0.8
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} itself is close to dropping new connections"
          description: Security groups and the host's own programs share this table. Raise net.netfilter.nf_conntrack_max.

      - alert: NetagentConntrackNearlyFull
        expr: netagent_router_conntrack_entries / netagent_router_conntrack_limit > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Router {{ $labels.router }} on {{ $labels.instance }} is close to dropping new connections
          description: Raise net.netfilter.nf_conntrack_max, or find the guest that opens them with `netagent top --sort connections`.

      - alert: NetagentHASplitBrain
        expr: sum by (router) (netagent_router_ha_active) > 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: HA router {{ $labels.router }} is active on several hosts
          description: The hosts do not hear each other's VRRP; check the HA network.

      - alert: NetagentHANoActive
        # The active host may run the stock agent, which has no metrics. Its standbys then hear it.
        expr: sum by (router) (netagent_router_ha_active) == 0 unless on (router) netagent_router_ha_peer_active == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: HA router {{ $labels.router }} is active on no host
          description: Check that its HA ports are ACTIVE, and that not every host is drained.
