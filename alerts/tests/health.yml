rule_files:
  - ../health.yml
evaluation_interval: 1m

tests:
  - name: a healthy daemon fires no alert when another target and a Redis node are down
    interval: 1m
    input_series:
      - { series: 'up{job="cw", instance="a"}', values: 1x20 }
      - { series: 'up{job="other", instance="b"}', values: 0x20 }
      - { series: 'cachewarden_build_info{job="cw", instance="a"}', values: 1x20 }
      - { series: 'cachewarden_polls_total{cache="shop", node="n"}', values: 500x20 }
      - { series: 'cachewarden_poll_failures_total{cache="shop", node="n"}', values: 0+60x20 }
      - { series: cachewarden_start_time_seconds, values: 1x9 600x10 }
      - { series: cachewarden_reload_failed, values: 0x20 }
      - { series: cachewarden_store_failed, values: 0x20 }
      - { series: cachewarden_history_failed, values: 0x20 }
      - { series: cachewarden_access_log_up, values: 1x20 }
      - { series: cachewarden_protection_output_up, values: 1x20 }
      - { series: cachewarden_whitelist_ids, values: 5000x20 }
      - { series: 'cachewarden_gate_requests_total{verdict="admitted"}', values: 0+6000x20 }
      - { series: 'cachewarden_gate_requests_total{verdict="invalid"}', values: 0+30x20 }
      - { series: 'cachewarden_outbox_waiting{receiver="mail"}', values: 0x20 }
      - { series: 'cachewarden_outbox_oldest_timestamp_seconds{receiver="mail"}', values: 0x20 }
      - { series: 'cachewarden_deliveries_total{receiver="mail", outcome="retried"}', values: 0+1x20 }
      - { series: 'cachewarden_deliveries_total{receiver="mail", outcome="refused"}', values: 3x20 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 20m, exp_samples: [] }

  - name: a daemon that exits fires one alert
    interval: 1m
    input_series:
      - { series: 'up{job="cw", instance="a"}', values: 1 0x20 }
      - { series: 'cachewarden_build_info{job="cw", instance="a"}', values: 1 stale }
    alert_rule_test:
      - { alertname: CachewardenDown, eval_time: 1m, exp_alerts: [] }
      - alertname: CachewardenDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: cw, instance: a, severity: critical }
            exp_annotations:
              summary: cachewarden at a is unreachable, so its caches may be unmonitored.
              runbook_url: docs/runbooks.md#cachewardendown
      - { alertname: CachewardenAbsent, eval_time: 20m, exp_alerts: [] }

  - name: a daemon that was never scraped is reported as absent
    interval: 1m
    alert_rule_test:
      - alertname: CachewardenAbsent
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: Prometheus scrapes no cachewarden.
              runbook_url: docs/runbooks.md#cachewardenabsent

  - name: each fault of a running daemon fires its alert
    interval: 1m
    input_series:
      - { series: cachewarden_build_info, values: 1x10 }
      - { series: 'cachewarden_polls_total{cache="shop", node="n"}', values: 500x10 }
      - { series: 'cachewarden_poll_failures_total{cache="shop", node="n"}', values: 0x10 }
      - { series: cachewarden_start_time_seconds, values: 0+60x10 }
      - { series: cachewarden_reload_failed, values: 1x10 }
      - { series: cachewarden_store_failed, values: 1x10 }
      - { series: cachewarden_history_failed, values: 1x10 }
      - { series: cachewarden_access_log_up, values: 0x10 }
      - { series: cachewarden_protection_output_up, values: 0x10 }
      - { series: cachewarden_whitelist_ids, values: 0x10 }
      - { series: 'cachewarden_gate_requests_total{verdict="invalid"}', values: 0+600x10 }
      - { series: 'cachewarden_outbox_waiting{receiver="mail"}', values: 2x10 }
      - { series: 'cachewarden_outbox_oldest_timestamp_seconds{receiver="mail"}', values: 60x10 }
      - { series: 'cachewarden_deliveries_total{receiver="chat", outcome="refused"}', values: 0 1x9 }
      - { series: cachewarden_outbox_dropped_total, values: 0 1x9 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="CachewardenNotPolling"}', value: 1 }
          - { labels: '{alertname="CachewardenRestarting"}', value: 1 }
          - { labels: '{alertname="CachewardenReloadFailed"}', value: 1 }
          - { labels: '{alertname="CachewardenStoreFailed"}', value: 1 }
          - { labels: '{alertname="CachewardenDeliveryStuck"}', value: 1 }
          - { labels: '{alertname="CachewardenMessagesLost"}', value: 2 }
          - { labels: '{alertname="CachewardenAccessLogUnreadable"}', value: 1 }
          - { labels: '{alertname="CachewardenExportFailed"}', value: 1 }
          - { labels: '{alertname="CachewardenGateRefusing"}', value: 1 }
          - { labels: '{alertname="CachewardenWhitelistUnusable"}', value: 1 }
