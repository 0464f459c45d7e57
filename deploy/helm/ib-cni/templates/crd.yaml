{{- /* It is a template, and not in crds/, because its removal is what tells the agents to clean their nodes. */ -}}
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
