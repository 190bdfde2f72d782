{{- if .Values.ovs.enabled -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: plait-ovs
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "plait.labels" "ovs" | nindent 4 }}
    {{- include "plait.ownLabels" .Values.labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "plait.labels" "ovs" | nindent 6 }}
  # Restarting the switch holds up new connections, so by default that is left to the administrator.
  updateStrategy:
    {{- toYaml (merge (dict) (default dict .Values.ovs.updateStrategy) (dict "type" "OnDelete")) | nindent 4 }}
  template:
    metadata:
      labels:
        {{- include "plait.labels" "ovs" | nindent 8 }}
      {{- include "plait.podMetadata" . | nindent 6 }}
    spec:
      {{- include "plait.pod" . | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: ovs
          {{- include "plait.image" . | nindent 10 }}
          command: [plait-ovs]
          readinessProbe:
            exec: {command: [plait-ovs, check]}
            periodSeconds: 5
            timeoutSeconds: 12
          livenessProbe:
            exec: {command: [plait-ovs, check]}
            periodSeconds: 15
            timeoutSeconds: 12
            failureThreshold: 4
          resources:
            {{- toYaml .Values.ovs.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              # NET_BROADCAST lets the switch hear of links in other namespaces.
              add: [NET_ADMIN, NET_RAW, NET_BROADCAST]
          volumeMounts:
            - {name: run, mountPath: /run/openvswitch}
            - {name: database, mountPath: /var/lib/plait-ovs}
            - {name: tun, mountPath: /dev/net}
      volumes:
        - name: run
          hostPath: {path: {{ .Values.ovs.runDir | quote }}, type: DirectoryOrCreate}
        - name: database
          hostPath: {path: /var/lib/plait-ovs, type: DirectoryOrCreate}
        - name: tun
          hostPath: {path: /dev/net, type: DirectoryOrCreate}
{{- end }}
