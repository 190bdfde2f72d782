{{/*
Not empty if the hooks are to be rendered. To kubectl a hook is an object like any other, so applying the output of
"helm template" would start the uninstall. That command asks no cluster as a rule, and lookup then finds nothing.
With --validate or --dry-run=server it does ask, and is recognised by agents that this release did not install.
*/}}
{{- define "plait.hasHooks" -}}
{{- $seesCluster := lookup "v1" "Namespace" "" "kube-system" -}}
{{- $agents := lookup "apps/v1" "DaemonSet" .Release.Namespace "plait" -}}
{{- $upgradesThem := and .Release.IsUpgrade (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $agents) -}}
{{- if or (.Values.hooks).inTemplate (and $seesCluster (or (not $agents) $upgradesThem)) }}true{{ end -}}
{{- end -}}

{{/* The metadata of a hook. It takes a dict of root, name, event and weight. Helm makes the lightest first. */}}
{{- define "plait.hookMetadata" -}}
name: {{ .name }}
namespace: {{ .root.Release.Namespace }}
labels:
  app.kubernetes.io/name: {{ .name }}
  {{- include "plait.ownLabels" .root.Values.labels | nindent 2 }}
annotations:
  helm.sh/hook: {{ .event }}
  helm.sh/hook-weight: {{ quote .weight }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
  helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
{{- end -}}

{{/*
The pod that runs a hook. It needs no pod network, and no DNS.
It may run on any node that is up. One that is down has the taint unreachable:NoExecute.
*/}}
{{- define "plait.runnerPod" -}}
restartPolicy: Never
hostNetwork: true
priorityClassName: system-cluster-critical
nodeSelector:
  kubernetes.io/os: linux
affinity:
  # Plait's own nodes have the image.
  podAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm:
          topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels: {app.kubernetes.io/name: plait}
tolerations:
  - {operator: Exists, effect: NoSchedule}
  - {key: node.kubernetes.io/not-ready, operator: Exists}
  - {key: CriticalAddonsOnly, operator: Exists}
  # This matches no taint. Without it, the API server would add one that tolerates a node that is down.
  - {key: node.kubernetes.io/unreachable, value: never, effect: NoExecute}
  {{- range .Values.tolerations }}
  {{- if .key }}
  - {{ toJson . }}
  {{- end }}
  {{- end }}
enableServiceLinks: false
{{ include "plait.pullSecrets" . }}
{{- end -}}

{{- define "plait.runnerFlags" -}}
- --namespace={{ .Release.Namespace }}
- --patience={{ int (default 90 (.Values.hooks).timeoutSeconds) }}s
{{ include "plait.apiServerFlag" . }}
{{- end -}}

{{- define "plait.hookContainer" -}}
{{ include "plait.image" . }}
resources: {{ toJson (default dict (.Values.hooks).resources) }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end -}}

{{- define "plait.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65534
  runAsGroup: 65534
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  seccompProfile: {type: RuntimeDefault}
  capabilities: {drop: [ALL]}
{{- end -}}
