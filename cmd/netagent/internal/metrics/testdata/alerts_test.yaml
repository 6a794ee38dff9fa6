rule_files: [../../../../../etc/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a healthy cloud raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="netagent",instance="a"}', values: 1x20}
      - {series: 'netagent_broker_up{instance="a"}', values: 1x9 0 1x9}
      - {series: 'netagent_guest_services_up{instance="a"}', values: 1x9 0 1x9}
      - {series: 'netagent_guest_services_restarts_total{instance="a"}', values: 0x9 1x10}
      - {series: 'netagent_sync_ready{instance="a"}', values: 0 0 1x18}
      - {series: 'netagent_resources{instance="a",state="ok"}', values: 5x20}
      - {series: 'netagent_repairs_total{instance="a"}', values: 0x9 1x10}
      - {series: 'netagent_rpc_errors_total{instance="a"}', values: 0x9 1x10}
      - {series: 'netagent_rpc_duration_seconds_count{instance="a"}', values: 0+2x20}
      - {series: 'netagent_router_conntrack_entries{instance="a"}', values: 10x20}
      - {series: 'netagent_router_conntrack_limit{instance="a"}', values: 100x20}
      - {series: 'netagent_router_ha_active{instance="a",router="r"}', values: 1x20}
      - {series: 'netagent_router_ha_active{instance="b",router="r"}', values: 0x20}
      - {series: 'netagent_router_ha_active{instance="a",router="active-at-a-stock-agent"}', values: 0x20}
      - {series: 'netagent_router_ha_active{instance="b",router="active-at-a-stock-agent"}', values: 0x20}
      - {series: 'netagent_router_ha_peer_active{instance="a",router="active-at-a-stock-agent"}', values: 1x9 0 1x9}
      - {series: 'netagent_router_ha_peer_active{instance="b",router="active-at-a-stock-agent"}', values: 0x20}
      - {series: 'netagent_metadata_up{instance="a"}', values: 1x9 0 1x9}
      - {series: 'netagent_dns_upstream_up{instance="a"}', values: 1x9 0 1x9}
      - {series: 'netagent_gateway_up{instance="a"}', values: 1x9 0 1x9}
      - {series: 'netagent_host_conntrack_entries{instance="a"}', values: 80x20}
      - {series: 'netagent_host_conntrack_limit{instance="a"}', values: 100x20}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[20m])', eval_time: 20m, exp_samples: []}

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'up{job="netagent",instance="a"}', values: 0x20}
      - {series: 'netagent_broker_up{instance="a"}', values: 0x20}
      - {series: 'netagent_guest_services_up{instance="a"}', values: 0x20}
      - {series: 'netagent_guest_services_restarts_total{instance="a"}', values: 0+1x20}
      - {series: 'netagent_sync_ready{instance="a"}', values: 1x20}
      - {series: 'netagent_sync_failing{instance="a"}', values: 1x20}
      - {series: 'netagent_sync_lag_seconds{instance="a"}', values: 90x20}
      - {series: 'netagent_resources{instance="a",state="failing"}', values: 1x20}
      - {series: 'netagent_repairs_total{instance="a"}', values: 0+1x20}
      - {series: 'netagent_rpc_errors_total{instance="a"}', values: 0+2x20}
      - {series: 'netagent_rpc_duration_seconds_count{instance="a"}', values: 0+2x20}
      - {series: 'netagent_router_conntrack_entries{instance="a"}', values: 90x20}
      - {series: 'netagent_router_conntrack_limit{instance="a"}', values: 100x20}
      - {series: 'netagent_router_ha_active{instance="a",router="split"}', values: 1x20}
      - {series: 'netagent_router_ha_active{instance="b",router="split"}', values: 1x20}
      - {series: 'netagent_router_ha_active{instance="a",router="dead"}', values: 0x20}
      - {series: 'netagent_router_ha_peer_active{instance="a",router="dead"}', values: 0x20}
      - {series: 'netagent_router_ha_active{instance="a",router="cannot-ask"}', values: 0x20}
      - {series: 'netagent_host_in_doubt{instance="a"}', values: 1x20}
      - {series: 'netagent_metadata_up{instance="a"}', values: 0x20}
      - {series: 'netagent_dns_upstream_up{instance="a"}', values: 0x20}
      - {series: 'netagent_gateway_up{instance="a",network="public"}', values: 0x20}
      - {series: 'netagent_gateway_up{instance="a",network="own",project="p"}', values: 0x20}
      - {series: 'netagent_host_conntrack_entries{instance="a"}', values: 81x20}
      - {series: 'netagent_host_conntrack_limit{instance="a"}', values: 100x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="NetagentDown"}', value: 1}
          - {labels: '{alertname="NetagentGuestServicesDown"}', value: 1}
          - {labels: '{alertname="NetagentGuestServicesKeepEnding"}', value: 1}
          - {labels: '{alertname="NetagentBrokerDown"}', value: 1}
          - {labels: '{alertname="NetagentNotSynced"}', value: 1}
          - {labels: '{alertname="NetagentLagging"}', value: 1}
          - {labels: '{alertname="NetagentResourcesFailing"}', value: 1}
          - {labels: '{alertname="NetagentRPCErrors"}', value: 1}
          - {labels: '{alertname="NetagentKeepsRepairing"}', value: 1}
          - {labels: '{alertname="NetagentConntrackNearlyFull"}', value: 1}
          - {labels: '{alertname="NetagentHASplitBrain"}', value: 1}
          - {labels: '{alertname="NetagentHANoActive"}', value: 2}
          - {labels: '{alertname="NetagentNeedsAnOperator"}', value: 1}
          - {labels: '{alertname="NetagentMetadataFailing"}', value: 1}
          - {labels: '{alertname="NetagentDNSUpstreamDown"}', value: 1}
          - {labels: '{alertname="NetagentGatewayDown"}', value: 1}
          - {labels: '{alertname="NetagentProjectGatewayDown"}', value: 1}
          - {labels: '{alertname="NetagentHostConntrackNearlyFull"}', value: 1}
