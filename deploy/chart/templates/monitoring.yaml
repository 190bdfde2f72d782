{{- /* It takes a dict of root, the option's values as option, and the labels that it has by default. */}}
{{- define "plait.monitoringMetadata" -}}
{{- $labels := mergeOverwrite (dict) .labels (default dict .root.Values.labels) (default dict .option.labels) -}}
namespace: {{ default .root.Release.Namespace .option.namespace | quote }}
labels:
  {{- include "plait.labels" "monitoring" | nindent 2 }}
  {{- include "plait.ownLabels" $labels | nindent 2 }}
{{- end }}

{{- with (.Values.monitoring).podMonitor }}
{{- if .enabled }}
{{- if not (include "plait.healthIsOpen" $) }}
  {{- fail (printf "monitoring.podMonitor needs health.host=0.0.0.0: Prometheus cannot reach the agents at %s" $.Values.health.host) }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: plait
  {{- include "plait.monitoringMetadata" (dict "root" $ "option" . "labels" dict) | nindent 2 }}
spec:
  # The alert rules need one job for all agents. This makes it "plait".
  jobLabel: app.kubernetes.io/name
  namespaceSelector:
    matchNames: [{{ quote $.Release.Namespace }}]
  selector:
    matchLabels:
      {{- include "plait.labels" "agent" | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      {{- with .interval }}
      interval: {{ quote . }}
      {{- end }}
      relabelings:
        # The alerts and the dashboard show the instance, so it is the node's name.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        # A pod's name would start new series at each rollout, and with them each alert's wait.
        - {action: labeldrop, regex: pod}
{{- end }}
{{- end }}

{{- with (.Values.monitoring).prometheusRule }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: plait
  {{- include "plait.monitoringMetadata" (dict "root" $ "option" . "labels" dict) | nindent 2 }}
spec:
  {{- $.Files.Get "monitoring/alerts.yaml" | required "the chart lacks monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- end }}

{{- with (.Values.monitoring).dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: plait-dashboard
  {{- include "plait.monitoringMetadata" (dict "root" $ "option" . "labels" (dict "grafana_dashboard" "1")) | nindent 2 }}
  {{- with include "plait.textMap" .annotations }}
  annotations:
    {{- nindent 4 . }}
  {{- end }}
data:
  plait.json: {{ $.Files.Get "monitoring/dashboard.json" | required "the chart lacks monitoring/dashboard.json" | toJson }}
{{- end }}
{{- end }}
