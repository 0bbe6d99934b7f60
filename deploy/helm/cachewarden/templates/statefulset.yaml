apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "cachewarden.metadata" (list . "" dict) | nindent 2 }}
spec:
  serviceName: {{ include "cachewarden.fullname" . }}
  replicas: {{ .Values.shards }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "cachewarden.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "cachewarden.selectorLabels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      # A Service named cachewarden would otherwise add CACHEWARDEN_ variables.
      enableServiceLinks: false
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $key := list "imagePullSecrets" "serviceAccountName" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with index $.Values $key }}
      {{- toYaml (dict $key .) | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: cachewarden
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [cachewarden]
          args:
            - run
            - --listen={{ .Values.listenHost }}:{{ .Values.port }}
            - --shard=$(POD_NAME)/{{ .Values.shards }}
            - --log-format={{ .Values.logFormat }}
          # Commands that `kubectl exec` runs find the daemon through these variables.
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: CACHEWARDEN_CONFIG
              value: /etc/cachewarden/cachewarden.toml
            - name: CACHEWARDEN_RELOAD_SOCKET
              value: /tmp/reload.sock
            - name: XDG_STATE_HOME
              value: /var/lib
            {{- with .Values.tokenSecret.name }}
            - name: CACHEWARDEN_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ quote . }}
                  key: {{ quote $.Values.tokenSecret.key }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: {{ .Values.port }}
          # /healthz reports the daemon's own services, so a Redis outage does not restart the pod.
          startupProbe:
            {{- include "cachewarden.healthRequest" . | nindent 12 }}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            {{- include "cachewarden.healthRequest" . | nindent 12 }}
            failureThreshold: 6
          readinessProbe:
            {{- include "cachewarden.healthRequest" . | nindent 12 }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - name: state
              mountPath: /var/lib/cachewarden
            - name: tmp
              mountPath: /tmp
            - name: settings
              mountPath: /etc/cachewarden
              readOnly: true
            {{- range $index, $name := .Values.secrets }}
            - name: secret-{{ $index }}
              mountPath: /etc/secrets/{{ $name }}
              readOnly: true
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- if not .Values.persistence.enabled }}
        - name: state
          emptyDir: {}
        {{- end }}
        - name: tmp
          emptyDir: {}
        - name: settings
          configMap:
            name: {{ .Values.existingConfigMap | default (include "cachewarden.fullname" .) | quote }}
        {{- range $index, $name := .Values.secrets }}
        - name: secret-{{ $index }}
          secret:
            secretName: {{ quote $name }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  {{- if .Values.persistence.enabled }}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.persistence.size }}
  {{- end }}
