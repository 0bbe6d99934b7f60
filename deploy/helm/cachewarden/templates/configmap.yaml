{{- if and .Values.settings .Values.existingConfigMap }}
{{- fail "settings and existingConfigMap cannot be combined" }}
{{- end }}
{{- if not .Values.existingConfigMap }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "cachewarden.metadata" (list . "" dict) | nindent 2 }}
data:
  cachewarden.toml: {{ toJson .Values.settings }}
{{- end }}
