{{- $settings := deepCopy (default dict .Values.settings) }}
{{- if .Values.replaceKubeProxy }}
  {{- if not (include "plait.isOn" (dig "replaceKubeProxy" true $settings)) }}
    {{- fail "replaceKubeProxy is true, but settings.replaceKubeProxy is false; remove the latter" }}
  {{- end }}
  {{- $_ := set $settings "replaceKubeProxy" true }}
{{- end }}
{{- range $layer := prepend (default list $settings.profiles) $settings }}
  {{- if and (include "plait.isOn" $layer.replaceKubeProxy) (not $.Values.apiServer) }}
    {{- fail "replaceKubeProxy needs apiServer, such as https://192.0.2.1:6443: without kube-proxy, the agent cannot reach the API server at its Service address" }}
  {{- end }}
  {{- if and (include "plait.isOn" $layer.allocateSubnets) (not $settings.clusterCIDR) }}
    {{- fail "allocateSubnets needs settings.clusterCIDR, such as 10.244.0.0/16, to take the subnets from" }}
  {{- end }}
{{- end }}
{{- range $settings.profiles }}
  {{- if or (kindIs "invalid" .name) (not .nodeSelector) }}
    {{- fail "each of settings.profiles needs a name, and a nodeSelector with at least one label" }}
  {{- end }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: plait
  namespace: {{ .Release.Namespace }}
  {{- include "plait.objectLabels" . | nindent 2 }}
data:
  settings.yaml: |
    # Agents follow this file as it changes. docs/settings.md lists the keys.
    {{- with $settings }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
