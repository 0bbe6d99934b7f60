{{/* A pod's revision label is this name with an 11-character suffix, and must not exceed 63 characters. */}}
{{- define "cachewarden.fullname" -}}
{{- $name := contains "cachewarden" .Release.Name | ternary .Release.Name (printf "%s-cachewarden" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "cachewarden.selectorLabels" -}}
app.kubernetes.io/name: cachewarden
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Takes the root context, a name suffix, and additional labels. */}}
{{- define "cachewarden.metadata" -}}
{{- $root := index . 0 -}}
name: {{ printf "%s%s" (include "cachewarden.fullname" $root) (index . 1) | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "cachewarden.selectorLabels" $root | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
  {{- with index . 2 }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}

{{- define "cachewarden.healthRequest" -}}
httpGet:
  path: /healthz
  port: http
  scheme: {{ upper .Values.scheme }}
timeoutSeconds: 5
{{- end -}}
