# Generated from deploy/helm by `make manifests`. DO NOT EDIT.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ib-fabric
  namespace: kube-system
  labels:
    app.kubernetes.io/name: ib-cni
spec:
  # A directory takes one switch at a time.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      app.kubernetes.io/name: ib-cni
      app.kubernetes.io/component: fabric
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ib-cni
        app.kubernetes.io/component: fabric
      annotations:
        partitions.conf: |
          storage=0x8010,ipoib: ALL=full;
          primary=0x8020,ipoib: ALL=full;
          tenant=0x8030,ipoib: ALL=full;
    spec:
      automountServiceAccountToken: false
      # The primary network may be waiting for this pod.
      hostNetwork: true
      priorityClassName: system-cluster-critical
      tolerations:
        - operator: Exists
      containers:
        - name: fabric
          image: "ib-cni:latest"
          imagePullPolicy: IfNotPresent
          command: [ib-fabric, run, --dir=/run/ib-fabric, --partitions=/etc/ib-fabric/partitions.conf]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          volumeMounts:
            - {name: fabric, mountPath: /run/ib-fabric}
            - {name: partitions, mountPath: /etc/ib-fabric}
      volumes:
        - name: fabric
          hostPath: {path: "/run/ib-fabric", type: DirectoryOrCreate}
        - name: partitions
          downwardAPI:
            items:
              - path: partitions.conf
                fieldRef: {fieldPath: "metadata.annotations['partitions.conf']"}
