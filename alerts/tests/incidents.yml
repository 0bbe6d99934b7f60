rule_files:
  - ../incidents.yml
evaluation_interval: 1m

tests:
  - name: each kind fires its own alert, and no other
    interval: 1m
    input_series:
      - { series: 'cachewarden_incidents_open{kind="down", severity="warning"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="stall", severity="warning"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="slots_down", severity="warning"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="split_brain", severity="warning"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="quorum_lost", severity="warning"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="failover", severity="warning"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="cold_start", severity="warning"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="eviction", severity="warning"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="avalanche", severity="warning"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="breakdown", severity="warning"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="key_change", severity="warning"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="traffic_loss", severity="warning"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="fill_failure", severity="warning"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="penetration", severity="warning"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="miss_surge", severity="warning"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="null_surge", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="expiry_forecast", severity="warning"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="hot_shard", severity="warning"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="cpu", severity="warning"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="latency", severity="warning"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="memory", severity="warning"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="connections", severity="warning"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="replication", severity="warning"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="anomaly", severity="warning"}', values: 1x10 }
    promql_expr_test:
      - expr: count by (alertname, kind) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="CacheDown", kind="down"}', value: 1 }
          - { labels: '{alertname="CacheStall", kind="stall"}', value: 1 }
          - { labels: '{alertname="CacheSlotsDown", kind="slots_down"}', value: 1 }
          - { labels: '{alertname="CacheSplitBrain", kind="split_brain"}', value: 1 }
          - { labels: '{alertname="CacheQuorumLost", kind="quorum_lost"}', value: 1 }
          - { labels: '{alertname="CacheFailover", kind="failover"}', value: 1 }
          - { labels: '{alertname="CacheColdStart", kind="cold_start"}', value: 1 }
          - { labels: '{alertname="CacheEviction", kind="eviction"}', value: 1 }
          - { labels: '{alertname="CacheAvalanche", kind="avalanche"}', value: 1 }
          - { labels: '{alertname="CacheBreakdown", kind="breakdown"}', value: 1 }
          - { labels: '{alertname="CacheKeyChange", kind="key_change"}', value: 1 }
          - { labels: '{alertname="CacheTrafficLoss", kind="traffic_loss"}', value: 1 }
          - { labels: '{alertname="CacheFillFailure", kind="fill_failure"}', value: 1 }
          - { labels: '{alertname="CachePenetration", kind="penetration"}', value: 1 }
          - { labels: '{alertname="CacheMissSurge", kind="miss_surge"}', value: 1 }
          - { labels: '{alertname="CacheNullSurge", kind="null_surge"}', value: 1 }
          - { labels: '{alertname="CacheExpiryForecast", kind="expiry_forecast"}', value: 1 }
          - { labels: '{alertname="CacheHotShard", kind="hot_shard"}', value: 1 }
          - { labels: '{alertname="CacheCpu", kind="cpu"}', value: 1 }
          - { labels: '{alertname="CacheLatency", kind="latency"}', value: 1 }
          - { labels: '{alertname="CacheMemory", kind="memory"}', value: 1 }
          - { labels: '{alertname="CacheConnections", kind="connections"}', value: 1 }
          - { labels: '{alertname="CacheReplication", kind="replication"}', value: 1 }
          - { labels: '{alertname="CacheAnomaly", kind="anomaly"}', value: 1 }

  - name: two daemons give one alert, which ends with the incident
    interval: 1m
    input_series:
      - series: cachewarden_incidents_open{instance="a", cache="shop", kind="penetration", severity="critical"}
        values: _ 1 1 stale
      - series: cachewarden_incidents_open{instance="b", cache="shop", kind="penetration", severity="critical"}
        values: _ 1 stale
    alert_rule_test:
      - { alertname: CachePenetration, eval_time: 0m, exp_alerts: [] }
      - alertname: CachePenetration
        eval_time: 1m
        exp_alerts:
          - exp_labels: { cache: shop, kind: penetration, severity: critical }
            exp_annotations:
              summary: shop receives many reads of nonexistent keys.
              runbook_url: docs/runbooks.md#penetration
      - { alertname: CachePenetration, eval_time: 3m, exp_alerts: [] }

  - name: incidents of severity watch fire no paging alert
    interval: 1m
    input_series:
      - { series: 'cachewarden_incidents_open{kind="down", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="stall", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="slots_down", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="split_brain", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="quorum_lost", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="failover", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="cold_start", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="eviction", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="avalanche", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="breakdown", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="key_change", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="traffic_loss", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="fill_failure", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="penetration", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="miss_surge", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="null_surge", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="expiry_forecast", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="hot_shard", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="cpu", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="latency", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="memory", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="connections", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="replication", severity="watch"}', values: 1x10 }
      - { series: 'cachewarden_incidents_open{kind="anomaly", severity="watch"}', values: 1x10 }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 9m, exp_samples: [] }
      - expr: count by (severity) (ALERTS)
        eval_time: 10m
        exp_samples:
          - { labels: '{severity="info"}', value: 1 }

  - name: two pods give one alert, and another namespace gives its own
    interval: 1m
    input_series:
      - series: cachewarden_incidents_open{instance="a", pod="a", node="a", pod_template_hash="1", namespace="production", cache="shop", kind="down", severity="critical"}
        values: 1x2
      - series: cachewarden_incidents_open{instance="b", pod="b", node="b", pod_template_hash="2", namespace="production", cache="shop", kind="down", severity="critical"}
        values: 1x2
      - series: cachewarden_incidents_open{instance="c", pod="c", node="a", pod_template_hash="1", namespace="staging", cache="shop", kind="down", severity="critical"}
        values: 1x2
    promql_expr_test:
      - expr: count by (namespace) (ALERTS{alertname="CacheDown"})
        eval_time: 1m
        exp_samples:
          - { labels: '{namespace="production"}', value: 1 }
          - { labels: '{namespace="staging"}', value: 1 }
