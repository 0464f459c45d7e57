# The cluster's primary network, on real cards.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
components: [../components/primary]
images:
  - name: ib-cni
    newName: ib-cni # where you pushed the image, such as registry.example.com/ib-cni
