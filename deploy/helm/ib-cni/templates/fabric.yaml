{{- if .Values.softwareFabric.enabled -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ib-fabric
  namespace: {{ .Release.Namespace }}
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
          {{- trim .Values.softwareFabric.partitions | nindent 10 }}
    spec:
      automountServiceAccountToken: false
      # The primary network may be waiting for this pod.
      hostNetwork: true
      priorityClassName: system-cluster-critical
      tolerations:
        - operator: Exists
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: fabric
          image: {{ quote .Values.image }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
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
          hostPath: {path: {{ quote .Values.softwareFabric.dir }}, type: DirectoryOrCreate}
        - name: partitions
          downwardAPI:
            items:
              - path: partitions.conf
                fieldRef: {fieldPath: "metadata.annotations['partitions.conf']"}
{{- end }}
