# docs/chart.md describes these values.

image:
  # The nodes must have this image, or be able to pull it. "make image" builds plait:dev.
  repository: plait
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # For example, [{name: registry}].
  pullSecrets: []

# The settings file, as docs/settings.md describes it. Agents follow it as it changes.
# For example, {auditNamespaces: [shop]} tries that namespace's NetworkPolicies without dropping anything.
settings: {}

# The API server's URL, for clusters where its Service address does not work before the pod network does.
apiServer: ""

# Serve Services to the nodes themselves and to outside clients too, so that kube-proxy can go. It needs apiServer.
replaceKubeProxy: false

# Run only on the nodes with these labels, as when nodes move from flannel one at a time (docs/flannel.md).
nodeSelector: {}

# The taints that Plait's pods tolerate. They always tolerate a node that is not ready, as one without a network is.
tolerations:
  - operator: Exists

# Further labels for all objects of the chart.
labels: {}
# Further labels and annotations for all its pods.
podLabels: {}
podAnnotations: {}

cni:
  # The container runtime's directories on the node. Debian's containerd needs a binDir of /usr/lib/cni.
  confDir: /etc/cni/net.d
  binDir: /opt/cni/bin

health:
  # Where /healthz, /readyz and /metrics are served, in the node's network.
  # Prometheus needs a host of 0.0.0.0.
  host: 127.0.0.1
  port: 9795

# Tell NetworkManager and systemd-networkd to leave Plait's devices alone.
# Turn this off where /etc is read-only.
hostDropIns: true

# Confine each agent to Plait's annotations and condition on its own Node.
admissionPolicy: true

agent:
  maxUnavailable: 10%
  # Replace an agent only when its pod is deleted. With uninstall, nodes can then leave one at a time.
  updateOnDelete: false
  # A DaemonSet's updateStrategy, in place of maxUnavailable. updateOnDelete and uninstall override it.
  updateStrategy: {}
  # How long a new agent must be ready before the next one is replaced.
  minReadySeconds: 0
  resources:
    requests: {cpu: 15m, memory: 96Mi}

ovs:
  # Turn this off where the nodes run Open vSwitch themselves.
  enabled: true
  # The directory of its sockets on the node.
  runDir: /run/openvswitch
  # Restarting the switch holds up new connections, so that is left to the administrator.
  updateStrategy:
    type: OnDelete
  resources:
    requests: {cpu: 50m, memory: 128Mi}

monitoring:
  # For the Prometheus Operator. It needs a health.host of 0.0.0.0.
  podMonitor:
    enabled: false
    # Empty means the release's namespace, here and below.
    namespace: ""
    # The labels by which your Prometheus selects it, such as {release: kube-prometheus-stack}.
    labels: {}
    # Empty means Prometheus's own interval.
    interval: ""
  # The alert rules, for the Prometheus Operator.
  prometheusRule:
    enabled: false
    namespace: ""
    labels: {}
  # The dashboard, in a ConfigMap for Grafana's sidecar. It has the label grafana_dashboard: "1", unless labels sets that.
  dashboard:
    enabled: false
    namespace: ""
    labels: {}
    annotations: {}

# The pods that "helm test" and "helm uninstall" run.
hooks:
  # Clean the nodes before "helm uninstall" deletes the release.
  uninstall: true
  # A hook fails when no further node has got ready or clean for this long.
  timeoutSeconds: 90
  resources: {}
  # Print the hooks in "helm template" too. NEVER give that output to kubectl: the uninstall hook would run at once.
  inTemplate: false

# Replace each agent with "plaitd uninstall", which cleans its node.
uninstall: false
