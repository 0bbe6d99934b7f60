# One alert for each kind of incident. The daemon has confirmed an incident before it shows it, so there is no `for`,
# and the alert takes its `severity` from the incident. Without the labels of a replica, two daemons on one
# cache give one alert.
groups:
  - name: cachewarden-incidents
    rules:
      - alert: CacheDown
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="down", severity!="watch"}) > 0
        annotations:
          summary: "A node of {{ $labels.cache }} is unreachable, or returns no sample."
          runbook_url: docs/runbooks.md#down

      - alert: CacheStall
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="stall", severity!="watch"}) > 0
        annotations:
          summary: "A node of {{ $labels.cache }} accepts requests and does not respond."
          runbook_url: docs/runbooks.md#stall

      - alert: CacheSlotsDown
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="slots_down", severity!="watch"}) > 0
        annotations:
          summary: "Some hash slots of {{ $labels.cache }} are not served."
          runbook_url: docs/runbooks.md#slots_down

      - alert: CacheSplitBrain
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="split_brain", severity!="watch"}) > 0
        annotations:
          summary: "{{ $labels.cache }} has two primaries for the same keys."
          runbook_url: docs/runbooks.md#split_brain

      - alert: CacheQuorumLost
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="quorum_lost", severity!="watch"}) > 0
        annotations:
          summary: "{{ $labels.cache }} has lost the quorum for a failover."
          runbook_url: docs/runbooks.md#quorum_lost

      - alert: CacheFailover
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="failover", severity!="watch"}) > 0
        annotations:
          summary: "{{ $labels.cache }} has a new primary."
          runbook_url: docs/runbooks.md#failover

      - alert: CacheFillFailure
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="fill_failure", severity!="watch"}) > 0
        annotations:
          summary: "Missed keys of {{ $labels.cache }} are not stored, or expire at once."
          runbook_url: docs/runbooks.md#fill_failure

      - alert: CacheTrafficLoss
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="traffic_loss", severity!="watch"}) > 0
        annotations:
          summary: "Applications have stopped reading {{ $labels.cache }}."
          runbook_url: docs/runbooks.md#traffic_loss

      - alert: CacheColdStart
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="cold_start", severity!="watch"}) > 0
        annotations:
          summary: "{{ $labels.cache }} has lost its keys, and reads fall through to the database."
          runbook_url: docs/runbooks.md#cold_start

      - alert: CacheEviction
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="eviction", severity!="watch"}) > 0
        annotations:
          summary: "{{ $labels.cache }} evicts keys that are still being read."
          runbook_url: docs/runbooks.md#eviction

      - alert: CacheAvalanche
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="avalanche", severity!="watch"}) > 0
        annotations:
          summary: "Many keys of {{ $labels.cache }} have expired simultaneously."
          runbook_url: docs/runbooks.md#avalanche

      - alert: CacheBreakdown
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="breakdown", severity!="watch"}) > 0
        annotations:
          summary: "A hot key of {{ $labels.cache }} is missing, and its readers rebuild it concurrently."
          runbook_url: docs/runbooks.md#breakdown

      - alert: CacheKeyChange
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="key_change", severity!="watch"}) > 0
        annotations:
          summary: "Reads of {{ $labels.cache }} have moved to new key names, which are not cached yet."
          runbook_url: docs/runbooks.md#key_change

      - alert: CachePenetration
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="penetration", severity!="watch"}) > 0
        annotations:
          summary: "{{ $labels.cache }} receives many reads of nonexistent keys."
          runbook_url: docs/runbooks.md#penetration

      - alert: CacheMissSurge
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="miss_surge", severity!="watch"}) > 0
        annotations:
          summary: "The miss ratio of {{ $labels.cache }} is far above its baseline, with no identified cause."
          runbook_url: docs/runbooks.md#miss_surge

      - alert: CacheNullSurge
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index, severity) (cachewarden_incidents_open{kind="null_surge"}) > 0
        # It adds no database load, so it fires only if it is sustained.
        for: 10m
        labels:
          severity: info
        annotations:
          summary: "Reads of cached nulls on {{ $labels.cache }} are far above their baseline."
          runbook_url: docs/runbooks.md#null_surge

      - alert: CacheExpiryForecast
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="expiry_forecast", severity!="watch"}) > 0
        annotations:
          summary: "Many keys of {{ $labels.cache }} will expire simultaneously."
          runbook_url: docs/runbooks.md#expiry_forecast

      - alert: CacheHotShard
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="hot_shard", severity!="watch"}) > 0
        annotations:
          summary: "One shard of {{ $labels.cache }} has a far higher load than the others."
          runbook_url: docs/runbooks.md#hot_shard

      - alert: CacheCpu
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="cpu", severity!="watch"}) > 0
        annotations:
          summary: "The main thread of a node of {{ $labels.cache }} is near CPU saturation."
          runbook_url: docs/runbooks.md#cpu

      - alert: CacheLatency
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="latency", severity!="watch"}) > 0
        annotations:
          summary: "The latency of {{ $labels.cache }} is far above its baseline."
          runbook_url: docs/runbooks.md#latency

      - alert: CacheMemory
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="memory", severity!="watch"}) > 0
        annotations:
          summary: "Writes to {{ $labels.cache }} fail with out-of-memory errors, or soon will."
          runbook_url: docs/runbooks.md#memory

      - alert: CacheConnections
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="connections", severity!="watch"}) > 0
        annotations:
          summary: "{{ $labels.cache }} rejects connections, or soon will."
          runbook_url: docs/runbooks.md#connections

      - alert: CacheReplication
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="replication", severity!="watch"}) > 0
        annotations:
          summary: "A replica of {{ $labels.cache }} is disconnected or lagging."
          runbook_url: docs/runbooks.md#replication

      - alert: CacheAnomaly
        expr: max without (instance, pod, pod_name, pod_ip, kubernetes_pod_name, kubernetes_node, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, apps_kubernetes_io_pod_index) (cachewarden_incidents_open{kind="anomaly", severity!="watch"}) > 0
        annotations:
          summary: "Commands on {{ $labels.cache }} fail, for a reason that no other alert covers."
          runbook_url: docs/runbooks.md#anomaly
