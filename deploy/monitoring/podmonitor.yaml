# For agents that run with --metrics-address=:9477.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: ib-cni
  namespace: kube-system
  labels:
    app.kubernetes.io/name: ib-cni
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ib-cni
      app.kubernetes.io/component: agent
  podMetricsEndpoints:
    # The agent declares no containerPort: on the host's network, one would keep its
    # successor from being scheduled. So the target is the pod's bare address.
    - path: /metrics
      relabelings:
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_container_name], regex: agent}
        - {sourceLabels: [__meta_kubernetes_pod_ip], regex: '([^:]+)', replacement: '$1:9477', targetLabel: __address__}
        - {sourceLabels: [__meta_kubernetes_pod_ip], regex: '(.*:.*)', replacement: '[$1]:9477', targetLabel: __address__}
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        - {replacement: ib-cni, targetLabel: job}
