{{- if .Values.rules.enabled }}
{{- range $name := .Values.rules.incidents | ternary (list "health" "incidents") (list "health") }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "cachewarden.metadata" (list $ (printf "-%s" $name) $.Values.rules.labels) | nindent 2 }}
spec:
  {{- $.Files.Get (printf "files/alerts/%s.yml" $name) | required "files/alerts must link to the repository's alerts/" | nindent 2 }}
{{- end }}
{{- end }}
