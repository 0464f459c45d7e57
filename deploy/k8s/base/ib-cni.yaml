# Generated from deploy/helm by `make manifests`. DO NOT EDIT.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ib-cni
  namespace: kube-system
  labels:
    app.kubernetes.io/name: ib-cni
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: addressblocks.ib-cni.github.io
  labels:
    app.kubernetes.io/name: ib-cni
spec:
  group: ib-cni.github.io
  scope: Cluster
  names:
    kind: AddressBlock
    plural: addressblocks
    singular: addressblock
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: PKey, type: string, jsonPath: .spec.pkey}
        - {name: CIDR, type: string, jsonPath: .spec.cidr}
        - {name: Node, type: string, jsonPath: .spec.node}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A node's claim to 32 addresses of an InfiniBand partition. Agents create and delete these.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [pkey, cidr, node]
              x-kubernetes-validations:
                - {rule: self == oldSelf, message: a claim cannot be changed}
              properties:
                pkey: {type: string, pattern: "^0x[89a-f][0-9a-f]{3}$", maxLength: 6, description: The partition.}
                cidr: {type: string, format: cidr, maxLength: 43, description: The addresses.}
                node: {type: string, maxLength: 253, description: The node that gives them out.}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ib-cni
  labels:
    app.kubernetes.io/name: ib-cni
rules:
  - apiGroups: [ib-cni.github.io]
    resources: [addressblocks]
    verbs: [list, watch, create, delete]
  # For pod CIDRs, and for the owner of the blocks.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # To tell an uninstall from a rollout.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [addressblocks.ib-cni.github.io]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ib-cni
  labels:
    app.kubernetes.io/name: ib-cni
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: ib-cni
subjects:
  - kind: ServiceAccount
    name: ib-cni
    namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ib-cni
  namespace: kube-system
  labels:
    app.kubernetes.io/name: ib-cni
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ib-cni
      app.kubernetes.io/component: agent
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ib-cni
        app.kubernetes.io/component: agent
    spec:
      serviceAccountName: ib-cni
      hostNetwork: true
      # In a rollout, the old agent must be able to kill a new one that hangs.
      hostPID: true
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        # It declares no port, which would keep a rollout's new pod from starting beside the old.
        - name: agent
          image: "ib-cni:latest"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --node-name=$(NODE_NAME)
            - --wait-for-card
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            # Of two agents on a node, the later rollout's serves, even if it is a rollback.
            - name: IB_CNI_GENERATION
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['pod-template-generation']"}
          # For the cards, the pods' namespaces and mounts that reach the host.
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          resources:
            requests:
              cpu: 250m
              memory: 256Mi
          startupProbe:
            exec: {command: [ib-agent, probe]}
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 120
          readinessProbe:
            exec: {command: [ib-agent, probe]}
            periodSeconds: 10
            timeoutSeconds: 10
          livenessProbe:
            exec: {command: [ib-agent, probe]}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            # The partitions' namespaces are pinned here, and must outlive the container.
            - {name: run, mountPath: /run/ib-cni, mountPropagation: Bidirectional}
            - {name: probe, mountPath: /run/ib-agent}
            - {name: cni-bin, mountPath: /opt/cni/bin}
            - {name: cni-conf, mountPath: /etc/cni/net.d}
            # A container's own /dev would lack a card whose driver loads later.
            - {name: cards, mountPath: /dev/infiniband}
      volumes:
        - name: run
          hostPath: {path: /run/ib-cni, type: DirectoryOrCreate}
        - name: probe
          emptyDir: {}
        - name: cni-bin
          hostPath: {path: "/opt/cni/bin", type: DirectoryOrCreate}
        - name: cni-conf
          hostPath: {path: "/etc/cni/net.d", type: DirectoryOrCreate}
        - name: cards
          hostPath: {path: /dev/infiniband, type: DirectoryOrCreate}
