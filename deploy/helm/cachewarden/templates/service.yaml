# Headless, since each shard serves only its own caches.
apiVersion: v1
kind: Service
metadata:
  {{- include "cachewarden.metadata" (list . "" dict) | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "cachewarden.selectorLabels" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.port }}
      targetPort: http
