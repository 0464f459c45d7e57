# Without the Prometheus operator, what is below spec is a rule file.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: ib-cni
  namespace: kube-system
  labels:
    app.kubernetes.io/name: ib-cni
spec:
  groups:
    - name: ib-cni
      rules:
        - alert: IBCNIAgentDown
          expr: max by (instance) (up{job="ib-cni"}) == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: ib-agent on {{ $labels.instance }} does not answer. Without it, its pods reach no other node.
        - alert: IBCNIPartitionDown
          expr: ib_cni_partition_up == 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: Partition {{ $labels.pkey }} on {{ $labels.instance }} is cut off. Run ib-agent doctor there.
        - alert: IBCNIAddressConflict
          expr: ib_cni_address_conflicts > 0
          labels: {severity: warning}
          annotations:
            summary: Another host uses an address of {{ $labels.instance }} on {{ $labels.pkey }}. ib-agent doctor names it.
        - alert: IBCNIAddFailing
          expr: rate(ib_cni_requests_total{verb="ADD", result="error"}[5m]) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Pods cannot be attached on {{ $labels.instance }}. The agent's log says why.
        - alert: IBCNIDroppingPackets
          # The other reasons are routine, or a pod's own doing.
          expr: rate(ib_cni_dropped_packets_total{reason=~"uplink_overflow|no_buffer|no_path|send_queue_stalled|send_failed|receive_failed|worker_behind"}[5m]) > 10
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: '{{ $labels.instance }} drops packets on {{ $labels.pkey }} for {{ $labels.reason }}.'
