# Rendered from deploy/chart by "make manifests".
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
      maxUnavailable: 100%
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
            - uninstall
            - --stay
            - --host-root=/host
            - "--health-address=127.0.0.1:9795"
          readinessProbe:
            httpGet: {host: "127.0.0.1", port: 9795, path: /readyz}
            periodSeconds: 2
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
