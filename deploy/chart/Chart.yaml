apiVersion: v2
name: plait
description: A Kubernetes pod network on Open vSwitch
type: application
# "make release" puts the release's version in place of both.
version: 0.1.1-0.dev
appVersion: dev
kubeVersion: ">=1.30.0-0"
keywords: [cni, network, network-policy, openvswitch]
