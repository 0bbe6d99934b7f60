# The daemon's own health. Load these even if the daemon does the paging, since it cannot report its own outage.
groups:
  - name: cachewarden-health
    rules:
      # A target counts as a daemon if it was one in the last day, so the scrape job may have any name.
      - alert: CachewardenDown
        expr: up == 0 and on (job, instance) last_over_time(cachewarden_build_info[1d])
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "cachewarden at {{ $labels.instance }} is unreachable, so its caches may be unmonitored."
          runbook_url: docs/runbooks.md#cachewardendown

      - alert: CachewardenAbsent
        expr: absent(cachewarden_build_info) unless on () ALERTS{alertname="CachewardenDown"}
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Prometheus scrapes no cachewarden.
          runbook_url: docs/runbooks.md#cachewardenabsent

      # An unreachable node still increments the failure counter, so both counters are constant only if the daemon stalls.
      - alert: CachewardenNotPolling
        expr: |
          count without (cache, node) (
            rate(cachewarden_polls_total[3m]) + rate(cachewarden_poll_failures_total[3m]) == 0
          )
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "cachewarden at {{ $labels.instance }} has stopped polling {{ $value }} node(s)."
          runbook_url: docs/runbooks.md#cachewardennotpolling

      - alert: CachewardenRestarting
        expr: changes(cachewarden_start_time_seconds[15m]) > 3
        labels:
          severity: warning
        annotations:
          summary: "cachewarden at {{ $labels.instance }} has restarted {{ $value }} times in 15 minutes."
          runbook_url: docs/runbooks.md#cachewardenrestarting

      - alert: CachewardenReloadFailed
        expr: cachewarden_reload_failed == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "cachewarden at {{ $labels.instance }} rejected its new settings, and uses the previous ones."
          runbook_url: docs/runbooks.md#cachewardenreloadfailed

      - alert: CachewardenStoreFailed
        expr: cachewarden_store_failed == 1 or cachewarden_history_failed == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "cachewarden at {{ $labels.instance }} cannot write to its state directory."
          runbook_url: docs/runbooks.md#cachewardenstorefailed

      - alert: CachewardenDeliveryStuck
        expr: |
          cachewarden_outbox_waiting > 0
            and time() - cachewarden_outbox_oldest_timestamp_seconds > 300
        labels:
          severity: critical
        annotations:
          summary: "{{ $value }} message(s) are queued for {{ $labels.receiver }}, the oldest for over 5 minutes."
          runbook_url: docs/runbooks.md#cachewardendeliverystuck

      - alert: CachewardenMessagesLost
        expr: |
          increase(cachewarden_deliveries_total{outcome="refused"}[15m]) > 0
            or increase(cachewarden_outbox_dropped_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "cachewarden at {{ $labels.instance }} has dropped a message{{ with $labels.receiver }} for {{ . }}{{ end }}."
          runbook_url: docs/runbooks.md#cachewardenmessageslost

      - alert: CachewardenAccessLogUnreadable
        expr: cachewarden_access_log_up == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "cachewarden cannot read {{ $labels.path }}, so that log causes no bans for {{ $labels.cache }}."
          runbook_url: docs/runbooks.md#cachewardenaccesslogunreadable

      - alert: CachewardenExportFailed
        expr: cachewarden_protection_output_up == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "cachewarden cannot update {{ $labels.output }}, so its bans are stale."
          runbook_url: docs/runbooks.md#cachewardenexportfailed

      - alert: CachewardenGateRefusing
        expr: increase(cachewarden_gate_requests_total{verdict="invalid"}[2m]) > 100
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "cachewarden at {{ $labels.instance }} cannot evaluate a gateway's requests, so it enforces nothing there."
          runbook_url: docs/runbooks.md#cachewardengaterefusing

      - alert: CachewardenWhitelistUnusable
        expr: cachewarden_whitelist_ids == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The id list of {{ $labels.measure }} is missing, stale or malformed, so it admits every id."
          runbook_url: docs/runbooks.md#cachewardenwhitelistunusable
