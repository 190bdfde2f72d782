image:
  # No image is published: build one with "make image", and load or push it.
  repository: plait
  tag: dev
  pullPolicy: IfNotPresent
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
  resources:
    requests: {cpu: 20m, memory: 96Mi}

ovs:
  # Turn this off where the nodes run Open vSwitch themselves.
  enabled: true
  # The directory of its sockets on the node.
  runDir: /run/openvswitch
  resources:
    requests: {cpu: 50m, memory: 128Mi}

# Replace each agent with "plaitd uninstall", which cleans its node.
uninstall: false
