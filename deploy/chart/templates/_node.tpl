{{/* What plaitd needs of its node, as the agent and to uninstall. */}}

{{- define "plait.nodeAccess" -}}
env:
  - name: NODE_NAME
    valueFrom:
      fieldRef: {fieldPath: spec.nodeName}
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
{{- end -}}

{{/* Each path is a directory, unless it has a type. */}}
{{- define "plait.nodePaths" -}}
- {name: ovs, pod: /run/openvswitch, node: {{ quote .Values.ovs.runDir }}}
- {name: run, pod: /run/plait, node: /run/plait}
- {name: state, pod: /var/lib/plait, node: /var/lib/plait}
- {name: leases, pod: /var/lib/cni/networks, node: /var/lib/cni/networks}
- {name: cni-conf, pod: /etc/cni/net.d, node: {{ quote .Values.cni.confDir }}}
- {name: cni-bin, pod: /opt/cni/bin, node: {{ quote .Values.cni.binDir }}}
- {name: sysctls, pod: /host/proc/sys/net, node: /proc/sys/net, type: Directory}
- {name: xtables-lock, pod: /run/xtables.lock, node: /run/xtables.lock, type: FileOrCreate}
{{- if .Values.hostDropIns }}
- {name: network-manager, pod: /host/etc/NetworkManager/conf.d, node: /etc/NetworkManager/conf.d}
- {name: networkd, pod: /host/etc/systemd/network, node: /etc/systemd/network}
- {name: dbus, pod: /host/run/dbus, node: /run/dbus}
{{- end }}
{{- end -}}

{{- define "plait.nodeMounts" -}}
{{- range include "plait.nodePaths" . | fromYamlArray }}
- {name: {{ .name }}, mountPath: {{ .pod }}}
{{- end }}
{{- end -}}

{{- define "plait.nodeVolumes" -}}
{{- range include "plait.nodePaths" . | fromYamlArray }}
- name: {{ .name }}
  hostPath: {path: {{ quote .node }}, type: {{ default "DirectoryOrCreate" .type }}}
{{- end }}
{{- end -}}
