apiVersion: v2
name: plait
description: A Kubernetes pod network on Open vSwitch
type: application
version: 0.1.0
kubeVersion: ">=1.30.0-0"
