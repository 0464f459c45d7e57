# Second networks on real cards. The cluster's own CNI stays as it is.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [base]
images:
  - name: ib-cni
    newName: ib-cni # where you pushed the image, such as registry.example.com/ib-cni
