apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ib-cni
  namespace: {{ .Release.Namespace }}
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
      {{- toYaml .Values.rollingUpdate | nindent 6 }}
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
      priorityClassName: {{ quote .Values.priorityClassName }}
      nodeSelector:
        {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations:
        {{- toYaml .Values.tolerations | nindent 8 }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        # It declares no port, which would keep a rollout's new pod from starting beside the old.
        - name: agent
          image: {{ quote .Values.image }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args:
            - run
            - --node-name=$(NODE_NAME)
            - --wait-for-card
            {{- if .Values.primary.enabled }}
            {{- $network := merge (dict "type" "ib-cni" "attach" "routed") .Values.primary.network }}
            {{- $list := dict "cniVersion" "1.0.0" "name" "ib-cni" "plugins" (prepend .Values.primary.chain $network) }}
            - {{ print "--primary=" (toJson $list) | quote }}
            {{- end }}
            {{- if .Values.softwareFabric.enabled }}
            - --fabric=/run/ib-fabric
            - --guid=auto
            {{- end }}
            {{- range $pkey, $namespaces := .Values.allow }}
            - {{ print "--allow=" $pkey "=" (join "," $namespaces) | quote }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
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
            {{- toYaml .Values.resources | nindent 12 }}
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
            {{- if .Values.softwareFabric.enabled }}
            - {name: fabric, mountPath: /run/ib-fabric}
            {{- end }}
      volumes:
        - name: run
          hostPath: {path: /run/ib-cni, type: DirectoryOrCreate}
        - name: probe
          emptyDir: {}
        - name: cni-bin
          hostPath: {path: {{ quote .Values.cni.binDir }}, type: DirectoryOrCreate}
        - name: cni-conf
          hostPath: {path: {{ quote .Values.cni.confDir }}, type: DirectoryOrCreate}
        - name: cards
          hostPath: {path: /dev/infiniband, type: DirectoryOrCreate}
        {{- if .Values.softwareFabric.enabled }}
        - name: fabric
          hostPath: {path: {{ quote .Values.softwareFabric.dir }}, type: DirectoryOrCreate}
        {{- end }}
