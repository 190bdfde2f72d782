apiVersion: v1
kind: ConfigMap
metadata:
  name: plait
  namespace: {{ .Release.Namespace }}
data:
  settings.yaml: |
    # Agents follow this file as it changes. docs/settings.md lists the keys.
    {{- with .Values.settings }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
