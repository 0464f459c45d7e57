apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: ib-cni}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: >-
          --primary={"cniVersion": "1.0.0", "name": "ib-cni", "plugins": [
            {"type": "ib-cni", "attach": "routed", "pkey": "0x8020", "ipMasq": true},
            {"type": "portmap", "capabilities": {"portMappings": true}}
          ]}
