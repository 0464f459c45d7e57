# A second network on one partition, and a pod on it. Multus reads these.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: storage
spec:
  config: |
    {"cniVersion": "1.0.0", "name": "storage", "type": "ib-cni", "pkey": "0x8010", "subnets": ["10.60.0.0/16", "fd60::/64"]}
---
apiVersion: v1
kind: Pod
metadata:
  name: on-storage
  annotations:
    k8s.v1.cni.cncf.io/networks: storage
spec:
  containers:
    - {name: shell, image: busybox, command: [sleep, infinity]}
