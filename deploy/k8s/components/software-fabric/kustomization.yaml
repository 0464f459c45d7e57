apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [fabric.yaml]
patches:
  - target: {kind: DaemonSet, name: ib-cni}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --fabric=/run/ib-fabric
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --guid=auto
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: fabric, mountPath: /run/ib-fabric}
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: fabric, hostPath: {path: /run/ib-fabric, type: DirectoryOrCreate}}
