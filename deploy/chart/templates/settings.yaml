{{- $settings := deepCopy (default dict .Values.settings) }}
{{- if .Values.replaceKubeProxy }}
  {{- if not (dig "replaceKubeProxy" true $settings) }}
    {{- fail "replaceKubeProxy is true, but settings.replaceKubeProxy is false; remove the latter" }}
  {{- end }}
  {{- $_ := set $settings "replaceKubeProxy" true }}
{{- end }}
{{- range $layer := prepend (default list $settings.profiles) $settings }}
  {{- if and $layer.replaceKubeProxy (not $.Values.apiServer) }}
    {{- fail "replaceKubeProxy needs apiServer, such as https://192.0.2.1:6443: without kube-proxy, the agent cannot reach the API server at its Service address" }}
  {{- end }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: plait
  namespace: {{ .Release.Namespace }}
data:
  settings.yaml: |
    # Agents follow this file as it changes. docs/settings.md lists the keys.
    {{- with $settings }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
