{{- $strategy := default dict .Values.agent.updateStrategy -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: plait
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "plait.labels" "agent" | nindent 4 }}
    {{- include "plait.ownLabels" .Values.labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "plait.labels" "agent" | nindent 6 }}
  {{- with .Values.agent.minReadySeconds }}
  minReadySeconds: {{ . }}
  {{- end }}
  updateStrategy:
    {{- $strategyIsOnDelete := eq (default "" $strategy.type) "OnDelete" }}
    {{- if or .Values.agent.updateOnDelete (and $strategyIsOnDelete (not .Values.uninstall)) }}
    type: OnDelete
    {{- else }}
    {{- $maxUnavailable := default .Values.agent.maxUnavailable ($strategy.rollingUpdate).maxUnavailable }}
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ ternary "100%" $maxUnavailable .Values.uninstall }}
    {{- end }}
  template:
    metadata:
      labels:
        {{- include "plait.labels" "agent" | nindent 8 }}
      {{- include "plait.podMetadata" . | nindent 6 }}
    spec:
      {{- include "plait.pod" . | nindent 6 }}
      serviceAccountName: plait
      containers:
        - name: agent
          {{- include "plait.image" . | nindent 10 }}
          command:
            - plaitd
            {{- if .Values.uninstall }}
            - uninstall
            - --stay
            {{- else }}
            - --config=/etc/plait/settings.yaml
            - --stock-plugins=/usr/local/lib/cni
            {{- end }}
            - --host-root=/host
            - {{ printf (ternary "--health-address=[%s]:%v" "--health-address=%s:%v" (contains ":" .Values.health.host)) .Values.health.host .Values.health.port | quote }}
            {{- include "plait.apiServerFlag" . | nindent 12 }}
          {{- if ((.Values.monitoring).podMonitor).enabled }}
          ports:
            - {name: metrics, containerPort: {{ .Values.health.port }}}
          {{- end }}
          readinessProbe:
            httpGet: { {{- include "plait.probe" . }}, path: /readyz}
            periodSeconds: 2
          {{- if not .Values.uninstall }}
          livenessProbe:
            httpGet: { {{- include "plait.probe" . }}, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          {{- end }}
          resources:
            {{- toYaml .Values.agent.resources | nindent 12 }}
          {{- include "plait.nodeAccess" . | nindent 10 }}
          volumeMounts:
            - {name: settings, mountPath: /etc/plait, readOnly: true}
            {{- include "plait.nodeMounts" . | trim | nindent 12 }}
      volumes:
        - name: settings
          configMap: {name: plait}
        {{- include "plait.nodeVolumes" . | trim | nindent 8 }}
