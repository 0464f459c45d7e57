# Second networks without cards, for nodes that share one machine and its /run/ib-fabric.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
components: [../components/software-fabric]
images:
  - name: ib-cni
    newName: ib-cni # where you pushed the image, such as registry.example.com/ib-cni
