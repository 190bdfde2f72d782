{{- if .Values.admissionPolicy -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: plait
  {{- include "plait.objectLabels" . | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes, nodes/status]
  matchConditions:
    - name: plait-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:plait'
  variables:
    - name: both
      expression: "[dyn(object), dyn(oldObject)]"
    - name: annotations
      expression: "variables.both.map(n, has(n.metadata.annotations) ? n.metadata.annotations : {})"
    - name: conditions
      expression: >-
        variables.both.map(n, has(n.status.conditions) ? n.status.conditions.filter(c, c.type != 'NetworkUnavailable') : [])
  validations:
    - expression: >-
        has(request.userInfo.extra) && 'authentication.kubernetes.io/node-name' in request.userInfo.extra &&
        request.userInfo.extra['authentication.kubernetes.io/node-name'] == [object.metadata.name]
      message: a Plait agent may change only its own Node
    - expression: >-
        variables.annotations.all(a, a.all(key, key.startsWith('plait-net.github.io/') ||
        variables.annotations.all(b, key in b && b[key] == a[key])))
      message: a Plait agent may change only Plait's annotations
    - expression: variables.conditions[0] == variables.conditions[1]
      message: a Plait agent may change only the NetworkUnavailable condition
    # The API server itself lets no one change podCIDRs that are set.
    - expression: >-
        variables.both.all(a, variables.both.all(b,
        a.spec.all(key, key in ['podCIDR', 'podCIDRs'] || key in b.spec && b.spec[key] == a.spec[key]) &&
        a.status.all(key, key == 'conditions' || key in b.status && b.status[key] == a.status[key]) &&
        a.metadata.all(key, key in ['annotations', 'managedFields', 'resourceVersion'] ||
        key in b.metadata && b.metadata[key] == a.metadata[key])))
      message: a Plait agent may change nothing but Plait's annotations, the NetworkUnavailable condition and empty podCIDRs
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: plait
  {{- include "plait.objectLabels" . | nindent 2 }}
spec:
  policyName: plait
  validationActions: [Deny]
{{- end }}
