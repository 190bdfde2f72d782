  # The stand-in image of kube-proxy holds nft alone.
  kubeProxyMode: nftables
kubeadmConfigPatches:
  - |
    kind: InitConfiguration
    skipPhases: [preflight, addon/coredns]
  # With the systemd driver under cgroup v1, a worker never registers.
  - |
    kind: KubeletConfiguration
    cgroupDriver: cgroupfs
