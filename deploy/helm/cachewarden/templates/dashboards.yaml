{{- if .Values.dashboards.enabled }}
{{- $dashboards := .Files.Glob "files/dashboards/*.json" }}
{{- if not $dashboards }}
{{- fail "files/dashboards must link to the repository's dashboards/" }}
{{- end }}
{{- range $path, $_ := $dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- $suffix := printf "-dashboard-%s" (base $path | trimSuffix ".json") }}
  {{- include "cachewarden.metadata" (list $ $suffix $.Values.dashboards.labels) | nindent 2 }}
  {{- with $.Values.dashboards.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  cachewarden-{{ base $path }}: |
    {{- $.Files.Get $path | nindent 4 }}
{{- end }}
{{- end }}
