image:
  # No image is published. Build the repository's Dockerfile, and push it to your registry.
  repository: cachewarden
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The text of cachewarden.toml. A change is reloaded without a restart. Refer to secrets by file, since this is a ConfigMap.
settings: ""
#  [[cache]]
#  name = "shop"
#  url = "redis://redis-headless.shop.svc:6379"
#  dns_sd = true
#  password = { file = "/etc/secrets/redis/password" }

# The name of a ConfigMap with the key cachewarden.toml, instead of `settings`.
existingConfigMap: ""

# The names of existing Secrets, each mounted at /etc/secrets/NAME. A change is reloaded without a restart.
secrets: []

# An existing Secret with the API token. Without it, each pod creates its own token in its volume.
tokenSecret:
  name: ""
  key: token

# The number of pods. Each watches its share of the caches.
shards: 1

# text or json
logFormat: json

# "[::]" on an IPv6 cluster.
listenHost: 0.0.0.0
port: 19121
# https if the settings have [web] tls_cert.
scheme: http

persistence:
  # Without it, baselines, incidents and unsent messages are lost with the pod.
  enabled: true
  size: 2Gi
  storageClassName: ""

resources:
  requests:
    cpu: 50m
    memory: 128Mi

# These need the Prometheus Operator. `labels` must match its selectors.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
  tlsConfig: {}
rules:
  enabled: false
  labels: {}
  # Also page for incidents through Prometheus. Leave it off if the settings have receivers, or each incident pages twice.
  incidents: false

# One ConfigMap per dashboard, for Grafana's sidecar.
dashboards:
  enabled: false
  labels:
    grafana_dashboard: "1"
  annotations: {}

# On OpenShift, set the three ids to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

# For a cloud's workload identity. The daemon does not use the Kubernetes API.
serviceAccountName: ""
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
# Replaces the objects' name, which is derived from the release's.
fullnameOverride: ""
