{{- define "plait.labels" -}}
app.kubernetes.io/name: plait
app.kubernetes.io/component: {{ . }}
{{- end -}}

{{- define "plait.pod" -}}
hostNetwork: true
priorityClassName: system-node-critical
nodeSelector:
  {{- range $key, $value := merge (dict "kubernetes.io/os" "linux") (default dict .Values.nodeSelector) }}
  {{- if not (kindIs "invalid" $value) }}
  {{ $key }}: {{ toString $value | toYaml }}
  {{- end }}
  {{- end }}
tolerations:
  - operator: Exists
enableServiceLinks: false
securityContext:
  # Where SELinux enforces, the usual type for containers may not use the node's directories.
  seLinuxOptions: {type: spc_t}
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end -}}

{{- define "plait.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (toString .Values.image.tag) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{- define "plait.probe" -}}
{{- if not (has .Values.health.host (list "" "0.0.0.0" "::")) -}}
host: {{ .Values.health.host | quote }}, {{ end -}}
port: {{ .Values.health.port }}
{{- end -}}
