# The directories that k3s uses with its own Flannel. Copy this for any other layout.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: ib-cni, namespace: kube-system}
      spec:
        template:
          spec:
            volumes:
              - name: cni-bin
                hostPath: {path: /var/lib/rancher/k3s/data/cni}
              - name: cni-conf
                hostPath: {path: /var/lib/rancher/k3s/agent/etc/cni/net.d}
