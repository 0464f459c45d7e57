apiVersion: v1
kind: ServiceAccount
metadata:
  name: ib-cni
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: ib-cni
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
    namespace: {{ .Release.Namespace }}
