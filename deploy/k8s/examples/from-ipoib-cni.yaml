# An ipoib-cni network with only "type" changed. Its old and new pods talk to each other.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: ipoib
spec:
  config: |
    {"cniVersion": "0.3.1", "name": "ipoib", "type": "ib-cni", "master": "ib0", "mtu": 2044,
     "ipam": {"type": "whereabouts", "range": "10.1.0.0/16"}}
