kubeadmConfigPatches:
  # This list takes the place of kind's own, so it must name kube-proxy again.
  - |
    kind: InitConfiguration
    skipPhases: [preflight, addon/coredns, addon/kube-proxy]
  - |
    kind: KubeletConfiguration
    cgroupDriver: cgroupfs
