apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication:
  x509: {clientCAFile: /etc/kubernetes/ca.crt}
# An image that was collected could not be pulled again.
imageGCHighThresholdPercent: 100
