# Rendered from deploy/chart by "make manifests".
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: plait
  namespace: kube-system
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: plait
  namespace: kube-system
data:
  settings.yaml: |
    # Agents follow this file as it changes. docs/settings.md lists the keys.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: plait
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
  # For allocateSubnets. The admission policy, if it is on, confines this to the podCIDRs of the agent's own Node.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: plait
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: plait}
subjects:
  - { kind: ServiceAccount, name: plait, namespace: "kube-system" }
---
# Events about Nodes belong in the default namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: plait
  namespace: default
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
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: plait}
subjects:
  - { kind: ServiceAccount, name: plait, namespace: "kube-system" }
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: plait
  namespace: kube-system
  labels:
    app.kubernetes.io/name: plait
    app.kubernetes.io/component: agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: plait
      app.kubernetes.io/component: agent
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: plait
        app.kubernetes.io/component: agent
    spec:
      hostNetwork: true
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      enableServiceLinks: false
      securityContext:
        # Where SELinux enforces, the usual type for containers may not use the node's directories.
        seLinuxOptions: {type: spc_t}
      serviceAccountName: plait
      containers:
        - name: agent
          image: "plait:dev"
          imagePullPolicy: IfNotPresent
          command:
            - plaitd
            - --config=/etc/plait/settings.yaml
            - --stock-plugins=/usr/local/lib/cni
            - --host-root=/host
            - "--health-address=127.0.0.1:9795"
          readinessProbe:
            httpGet: {host: "127.0.0.1", port: 9795, path: /readyz}
            periodSeconds: 2
          livenessProbe:
            httpGet: {host: "127.0.0.1", port: 9795, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests:
              cpu: 15m
              memory: 96Mi
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            seccompProfile: {type: RuntimeDefault}
            # The runtime's profile forbids the D-Bus call that makes a daemon read its drop-in.
            appArmorProfile: {type: Unconfined}
            capabilities:
              drop: [ALL]
              # NET_RAW is for pings and legacy iptables, DAC_OVERRIDE for sockets and directories that are not root's.
              add: [NET_ADMIN, NET_RAW, DAC_OVERRIDE]
          volumeMounts:
            - {name: settings, mountPath: /etc/plait, readOnly: true}
            - {name: ovs, mountPath: /run/openvswitch}
            - {name: run, mountPath: /run/plait}
            - {name: state, mountPath: /var/lib/plait}
            - {name: leases, mountPath: /var/lib/cni/networks}
            - {name: cni-conf, mountPath: /etc/cni/net.d}
            - {name: cni-bin, mountPath: /opt/cni/bin}
            - {name: sysctls, mountPath: /host/proc/sys/net}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: network-manager, mountPath: /host/etc/NetworkManager/conf.d}
            - {name: networkd, mountPath: /host/etc/systemd/network}
            - {name: dbus, mountPath: /host/run/dbus}
      volumes:
        - name: settings
          configMap: {name: plait}
        - name: ovs
          hostPath: {path: "/run/openvswitch", type: DirectoryOrCreate}
        - name: run
          hostPath: {path: "/run/plait", type: DirectoryOrCreate}
        - name: state
          hostPath: {path: "/var/lib/plait", type: DirectoryOrCreate}
        - name: leases
          hostPath: {path: "/var/lib/cni/networks", type: DirectoryOrCreate}
        - name: cni-conf
          hostPath: {path: "/etc/cni/net.d", type: DirectoryOrCreate}
        - name: cni-bin
          hostPath: {path: "/opt/cni/bin", type: DirectoryOrCreate}
        - name: sysctls
          hostPath: {path: "/proc/sys/net", type: Directory}
        - name: xtables-lock
          hostPath: {path: "/run/xtables.lock", type: FileOrCreate}
        - name: network-manager
          hostPath: {path: "/etc/NetworkManager/conf.d", type: DirectoryOrCreate}
        - name: networkd
          hostPath: {path: "/etc/systemd/network", type: DirectoryOrCreate}
        - name: dbus
          hostPath: {path: "/run/dbus", type: DirectoryOrCreate}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: plait-ovs
  namespace: kube-system
  labels:
    app.kubernetes.io/name: plait
    app.kubernetes.io/component: ovs
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: plait
      app.kubernetes.io/component: ovs
  # Restarting the switch holds up new connections, so by default that is left to the administrator.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        app.kubernetes.io/name: plait
        app.kubernetes.io/component: ovs
    spec:
      hostNetwork: true
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      enableServiceLinks: false
      securityContext:
        # Where SELinux enforces, the usual type for containers may not use the node's directories.
        seLinuxOptions: {type: spc_t}
      automountServiceAccountToken: false
      containers:
        - name: ovs
          image: "plait:dev"
          imagePullPolicy: IfNotPresent
          command: [plait-ovs]
          readinessProbe:
            exec: {command: [plait-ovs, check]}
            periodSeconds: 5
            timeoutSeconds: 12
          livenessProbe:
            exec: {command: [plait-ovs, check]}
            periodSeconds: 15
            timeoutSeconds: 12
            failureThreshold: 4
          resources:
            requests:
              cpu: 50m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              # NET_BROADCAST lets the switch hear of links in other namespaces.
              add: [NET_ADMIN, NET_RAW, NET_BROADCAST]
          volumeMounts:
            - {name: run, mountPath: /run/openvswitch}
            - {name: database, mountPath: /var/lib/plait-ovs}
            - {name: tun, mountPath: /dev/net}
      volumes:
        - name: run
          hostPath: {path: "/run/openvswitch", type: DirectoryOrCreate}
        - name: database
          hostPath: {path: /var/lib/plait-ovs, type: DirectoryOrCreate}
        - name: tun
          hostPath: {path: /dev/net, type: DirectoryOrCreate}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: plait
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
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:plait'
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
spec:
  policyName: plait
  validationActions: [Deny]
