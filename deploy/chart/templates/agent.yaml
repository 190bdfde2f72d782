apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: plait
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "plait.labels" "agent" | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "plait.labels" "agent" | nindent 6 }}
  updateStrategy:
    {{- if .Values.agent.updateOnDelete }}
    type: OnDelete
    {{- else }}
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ ternary "100%" .Values.agent.maxUnavailable .Values.uninstall }}
    {{- end }}
  template:
    metadata:
      labels:
        {{- include "plait.labels" "agent" | nindent 8 }}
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
            {{- with .Values.apiServer }}
            - {{ printf "--api-server=%s" . | quote }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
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
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            seccompProfile: {type: RuntimeDefault}
            {{- if .Values.hostDropIns }}
            # The runtime's profile forbids the D-Bus call that makes a daemon read its drop-in.
            appArmorProfile: {type: Unconfined}
            {{- end }}
            capabilities:
              drop: [ALL]
              # NET_RAW is for pings and legacy iptables, DAC_OVERRIDE for sockets and directories that are not root's.
              add: [NET_ADMIN, NET_RAW, DAC_OVERRIDE]
          {{- $mounts := list
            (list "ovs" "/run/openvswitch" .Values.ovs.runDir "DirectoryOrCreate")
            (list "run" "/run/plait" "/run/plait" "DirectoryOrCreate")
            (list "state" "/var/lib/plait" "/var/lib/plait" "DirectoryOrCreate")
            (list "leases" "/var/lib/cni/networks" "/var/lib/cni/networks" "DirectoryOrCreate")
            (list "cni-conf" "/etc/cni/net.d" .Values.cni.confDir "DirectoryOrCreate")
            (list "cni-bin" "/opt/cni/bin" .Values.cni.binDir "DirectoryOrCreate")
            (list "sysctls" "/host/proc/sys/net" "/proc/sys/net" "Directory")
            (list "xtables-lock" "/run/xtables.lock" "/run/xtables.lock" "FileOrCreate") }}
          {{- if .Values.hostDropIns }}
          {{- $mounts = concat $mounts (list
            (list "network-manager" "/host/etc/NetworkManager/conf.d" "/etc/NetworkManager/conf.d" "DirectoryOrCreate")
            (list "networkd" "/host/etc/systemd/network" "/etc/systemd/network" "DirectoryOrCreate")
            (list "dbus" "/host/run/dbus" "/run/dbus" "DirectoryOrCreate")) }}
          {{- end }}
          volumeMounts:
            - {name: settings, mountPath: /etc/plait, readOnly: true}
            {{- range $mounts }}
            - {name: {{ index . 0 }}, mountPath: {{ index . 1 }}}
            {{- end }}
      volumes:
        - name: settings
          configMap: {name: plait}
        {{- range $mounts }}
        - name: {{ index . 0 }}
          hostPath: {path: {{ index . 2 | quote }}, type: {{ index . 3 }}}
        {{- end }}
