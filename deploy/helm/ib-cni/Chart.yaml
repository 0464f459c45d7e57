apiVersion: v2
name: ib-cni
description: Pods on InfiniBand partitions, without SR-IOV or a fabric manager
version: 0.1.0
kubeVersion: ">=1.25.0-0"
