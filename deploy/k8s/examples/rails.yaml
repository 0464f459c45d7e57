# Eight rails: one network per card, each with a subnet of its own, and a pod on all.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: rail0
spec:
  config: |
    {"cniVersion": "1.0.0", "name": "rail0", "type": "ib-cni", "device": "mlx5_0", "pkey": "0x8010", "subnets": ["10.70.0.0/16"]}
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: rail1
spec:
  config: |
    {"cniVersion": "1.0.0", "name": "rail1", "type": "ib-cni", "device": "mlx5_1", "pkey": "0x8010", "subnets": ["10.71.0.0/16"]}
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: rail2
spec:
  config: |
    {"cniVersion": "1.0.0", "name": "rail2", "type": "ib-cni", "device": "mlx5_2", "pkey": "0x8010", "subnets": ["10.72.0.0/16"]}
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: rail3
spec:
  config: |
    {"cniVersion": "1.0.0", "name": "rail3", "type": "ib-cni", "device": "mlx5_3", "pkey": "0x8010", "subnets": ["10.73.0.0/16"]}
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: rail4
spec:
  config: |
    {"cniVersion": "1.0.0", "name": "rail4", "type": "ib-cni", "device": "mlx5_4", "pkey": "0x8010", "subnets": ["10.74.0.0/16"]}
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: rail5
spec:
  config: |
    {"cniVersion": "1.0.0", "name": "rail5", "type": "ib-cni", "device": "mlx5_5", "pkey": "0x8010", "subnets": ["10.75.0.0/16"]}
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: rail6
spec:
  config: |
    {"cniVersion": "1.0.0", "name": "rail6", "type": "ib-cni", "device": "mlx5_6", "pkey": "0x8010", "subnets": ["10.76.0.0/16"]}
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: rail7
spec:
  config: |
    {"cniVersion": "1.0.0", "name": "rail7", "type": "ib-cni", "device": "mlx5_7", "pkey": "0x8010", "subnets": ["10.77.0.0/16"]}
---
apiVersion: v1
kind: Pod
metadata:
  name: on-rails
  annotations:
    k8s.v1.cni.cncf.io/networks: rail0,rail1,rail2,rail3,rail4,rail5,rail6,rail7
spec:
  containers:
    - {name: shell, image: busybox, command: [sleep, infinity]}
