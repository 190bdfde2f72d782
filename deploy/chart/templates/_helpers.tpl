{{/*
"helm upgrade --reuse-values" brings none of the defaults that the installed chart lacked. So the templates
must not count on a value that came after the first release: (.Values.a).b is empty if a is missing.
*/}}

{{/* The labels that select a component's pods. A selector can never change. */}}
{{- define "plait.labels" -}}
app.kubernetes.io/name: plait
app.kubernetes.io/component: {{ . }}
{{- end -}}

{{/* A value as text. Helm holds numbers as floats, which toString would print as 2.0260101e+07. */}}
{{- define "plait.text" -}}
{{- if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end -}}
{{- end -}}

{{/* A map with its values as text. It leaves out null, which takes back an earlier value. */}}
{{- define "plait.textMap" -}}
{{- $lines := list }}
{{- range $key, $value := . }}
  {{- if not (kindIs "invalid" $value) }}
    {{- $lines = append $lines (toYaml (dict $key (include "plait.text" $value))) }}
  {{- end }}
{{- end }}
{{- join "\n" $lines }}
{{- end -}}

{{/* A map of the user's own labels. */}}
{{- define "plait.ownLabels" -}}
{{- range list "app.kubernetes.io/name" "app.kubernetes.io/component" }}
  {{- if hasKey (default dict $) . }}
    {{- fail (printf "the label %s cannot be set, since Plait finds its pods by it" .) }}
  {{- end }}
{{- end }}
{{- include "plait.textMap" . }}
{{- end -}}

{{/* The labels of an object that has none but the user's. */}}
{{- define "plait.objectLabels" -}}
{{- with include "plait.ownLabels" .Values.labels -}}
labels:
  {{- nindent 2 . }}
{{- end }}
{{- end -}}

{{/* The rest of a pod's metadata. It must follow the last of the pod's labels. */}}
{{- define "plait.podMetadata" -}}
{{- include "plait.ownLabels" .Values.podLabels | indent 2 }}
{{- with include "plait.textMap" .Values.podAnnotations }}
annotations:
  {{- nindent 2 . }}
{{- end }}
{{- end -}}

{{/* The nodes that Plait runs on. */}}
{{- define "plait.nodes" -}}
nodeSelector:
  {{- include "plait.textMap" (merge (dict "kubernetes.io/os" "linux") (default dict .Values.nodeSelector)) | nindent 2 }}
tolerations:
  {{- $all := list (dict "operator" "Exists") }}
  {{- if or (kindIs "invalid" .Values.tolerations) (deepEqual .Values.tolerations $all) }}
  {{- toYaml $all | nindent 2 }}
  {{- else }}
  {{- toYaml (append .Values.tolerations (dict "key" "node.kubernetes.io/not-ready" "operator" "Exists")) | nindent 2 }}
  {{- end }}
{{- end -}}

{{/* What the pods that work on a node have in common. */}}
{{- define "plait.pod" -}}
hostNetwork: true
priorityClassName: system-node-critical
{{ include "plait.nodes" . }}
enableServiceLinks: false
securityContext:
  # Where SELinux enforces, the usual type for containers may not use the node's directories.
  seLinuxOptions: {type: spc_t}
{{ include "plait.pullSecrets" . }}
{{- end -}}

{{- define "plait.pullSecrets" -}}
{{- with .Values.image.pullSecrets -}}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end -}}

{{- define "plait.image" -}}
{{- $tag := .Chart.AppVersion }}
{{- if not (kindIs "invalid" .Values.image.tag) }}
  {{- $tag = default $tag (include "plait.text" .Values.image.tag) }}
{{- end -}}
image: {{ printf "%s:%s" .Values.image.repository $tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{- define "plait.apiServerFlag" -}}
{{- with .Values.apiServer -}}
- {{ printf "--api-server=%s" . | quote }}
{{- end }}
{{- end -}}

{{/* Not empty if the agents' health port is open on all of a node's addresses. */}}
{{- define "plait.healthIsOpen" -}}
{{- if has .Values.health.host (list "" "0.0.0.0" "::") }}true{{ end -}}
{{- end -}}

{{- define "plait.probe" -}}
{{- if not (include "plait.healthIsOpen" .) -}}
host: {{ .Values.health.host | quote }}, {{ end -}}
port: {{ .Values.health.port }}
{{- end -}}

{{/* Not empty if a setting's value means true, as the agent reads it. */}}
{{- define "plait.isOn" -}}
{{- if has (lower (toString .)) (list "true" "yes" "on") }}true{{ end -}}
{{- end -}}
