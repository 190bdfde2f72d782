{{- /* "helm test --logs" takes each hook's name for that of a pod, and fails if there is none. So all have the pod's name. */}}
{{- if include "plait.hasHooks" . }}
{{- $hook := dict "root" . "name" "plait-test" "event" "test" "weight" 0 }}
{{- $port := 9796 -}}
# The namespace may deny all traffic by default.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "plait.hookMetadata" $hook | nindent 2 }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: plait-test}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: {{ $port }}}]
  egress:
    - ports: [{port: {{ $port }}}]
      to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: plait-test}
---
# An ordinary pod on each of Plait's nodes.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "plait.hookMetadata" (set $hook "weight" 1) | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: plait-test
      app.kubernetes.io/component: echo
  template:
    metadata:
      labels:
        app.kubernetes.io/name: plait-test
        app.kubernetes.io/component: echo
      {{- include "plait.podMetadata" . | nindent 6 }}
    spec:
      {{- include "plait.nodes" . | nindent 6 }}
      {{- include "plait.pullSecrets" . | nindent 6 }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 1
      containers:
        - name: echo
          {{- include "plait.hookContainer" . | nindent 10 }}
          command: [plaitctl, hook, echo, --port={{ $port }}]
          readinessProbe:
            tcpSocket: {port: {{ $port }}}
            periodSeconds: 2
          {{- include "plait.unprivileged" . | nindent 10 }}
---
# This has the pods above call each other. It stays for its log, until the next test or the uninstall.
apiVersion: v1
kind: Pod
metadata:
  name: plait-test
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: plait-test
    app.kubernetes.io/component: runner
    {{- include "plait.ownLabels" (merge (dict) (default dict .Values.podLabels) (default dict .Values.labels)) | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-weight: "2"
    helm.sh/hook-delete-policy: before-hook-creation
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
    {{- include "plait.textMap" .Values.podAnnotations | nindent 4 }}
spec:
  {{- include "plait.runnerPod" . | nindent 2 }}
  serviceAccountName: plait
  containers:
    - name: test
      {{- include "plait.hookContainer" . | nindent 6 }}
      command:
        - plaitctl
        - hook
        - test
        - --port={{ $port }}
        {{- include "plait.runnerFlags" . | nindent 8 }}
      {{- include "plait.unprivileged" . | nindent 6 }}
{{- end }}
