{{- /* These run before Helm deletes anything, so Open vSwitch and the agents' service account are still there. */}}
{{- if and (include "plait.hasHooks" .) (ne (toString (.Values.hooks).uninstall) "false") }}
{{- $hook := dict "root" . "name" "plait-uninstall" "event" "pre-delete" "weight" 0 -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "plait.hookMetadata" $hook | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "plait.hookMetadata" $hook | nindent 2 }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [plait, plait-uninstall], verbs: [get, delete]}
  - {apiGroups: [""], resources: [pods], resourceNames: [plait-test], verbs: [delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "plait.hookMetadata" (set $hook "weight" 1) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: plait-uninstall}
subjects:
  - { kind: ServiceAccount, name: plait-uninstall, namespace: {{ .Release.Namespace | quote }} }
---
# A pod of this DaemonSet starts when its node's agent is gone, and is ready when the node is clean.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "plait.hookMetadata" (set $hook "weight" 2) | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: plait-uninstall
      app.kubernetes.io/component: cleaner
  template:
    metadata:
      labels:
        app.kubernetes.io/name: plait-uninstall
        app.kubernetes.io/component: cleaner
      {{- include "plait.podMetadata" . | nindent 6 }}
    spec:
      {{- include "plait.pod" . | nindent 6 }}
      serviceAccountName: plait
      terminationGracePeriodSeconds: 1
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "plait.labels" "agent" | nindent 18 }}
      initContainers:
        - name: uninstall
          {{- include "plait.hookContainer" . | nindent 10 }}
          command:
            - plaitd
            - uninstall
            - --host-root=/host
            {{- include "plait.apiServerFlag" . | nindent 12 }}
          {{- include "plait.nodeAccess" . | nindent 10 }}
          volumeMounts:
            {{- include "plait.nodeMounts" . | trim | nindent 12 }}
        {{- if .Values.ovs.enabled }}
        - name: database
          {{- include "plait.hookContainer" . | nindent 10 }}
          command: [find, /var/lib/plait-ovs, -mindepth, "1", -delete]
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            seccompProfile: {type: RuntimeDefault}
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: database, mountPath: /var/lib/plait-ovs}
        {{- end }}
      containers:
        - name: done
          {{- include "plait.hookContainer" . | nindent 10 }}
          command: [sleep, infinity]
          {{- include "plait.unprivileged" . | nindent 10 }}
      volumes:
        {{- include "plait.nodeVolumes" . | trim | nindent 8 }}
        {{- if .Values.ovs.enabled }}
        - name: database
          hostPath: {path: /var/lib/plait-ovs, type: DirectoryOrCreate}
        {{- end }}
---
# This deletes the agents' DaemonSet, and waits for the pods above.
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "plait.hookMetadata" (set $hook "weight" 3) | nindent 2 }}
spec:
  backoffLimit: 0
  # A Job that an interrupted Helm has left must not start long after.
  activeDeadlineSeconds: 1800
  template:
    metadata:
      labels:
        app.kubernetes.io/name: plait-uninstall
        app.kubernetes.io/component: runner
      {{- include "plait.podMetadata" . | nindent 6 }}
    spec:
      {{- include "plait.runnerPod" . | nindent 6 }}
      serviceAccountName: plait-uninstall
      containers:
        - name: uninstall
          {{- include "plait.hookContainer" . | nindent 10 }}
          command:
            - plaitctl
            - hook
            - uninstall
            - --release={{ .Release.Name }}
            {{- if not (.Values.hooks).inTemplate }}
            - --helm-only
            {{- end }}
            - --revision={{ .Release.Revision }}
            {{- include "plait.runnerFlags" . | nindent 12 }}
          {{- include "plait.unprivileged" . | nindent 10 }}
{{- end }}
