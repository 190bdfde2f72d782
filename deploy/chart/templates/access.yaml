apiVersion: v1
kind: ServiceAccount
metadata:
  name: plait
  namespace: {{ .Release.Namespace }}
  {{- include "plait.objectLabels" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: plait
  {{- include "plait.objectLabels" . | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [nodes, namespaces, pods, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies]
    verbs: [list, watch]
  # The agent learns from this watch when that CRD is installed.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [clusternetworkpolicies.policy.networking.k8s.io]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  {{- $mayAllocate := .Values.admissionPolicy }}
  {{- $settings := default dict .Values.settings }}
  {{- range prepend (default list $settings.profiles) $settings }}
  {{- $mayAllocate = or $mayAllocate (include "plait.isOn" .allocateSubnets) }}
  {{- end }}
  {{- if $mayAllocate }}
  # For allocateSubnets. The admission policy, if it is on, confines this to the podCIDRs of the agent's own Node.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: plait
  {{- include "plait.objectLabels" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: plait}
subjects:
  - { kind: ServiceAccount, name: plait, namespace: {{ .Release.Namespace | quote }} }
---
# Events about Nodes belong in the default namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: plait
  namespace: default
  {{- include "plait.objectLabels" . | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: plait
  namespace: default
  {{- include "plait.objectLabels" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: plait}
subjects:
  - { kind: ServiceAccount, name: plait, namespace: {{ .Release.Namespace | quote }} }
