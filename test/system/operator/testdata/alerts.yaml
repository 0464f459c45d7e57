# Every alert fires for the node "ill", and none for the node "well".
rule_files: [rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="ib-cni", instance="ill"}', values: 0x20}
      - {series: 'ib_cni_partition_up{instance="ill"}', values: 0x20}
      - {series: 'ib_cni_address_conflicts{instance="ill"}', values: 1x20}
      - {series: 'ib_cni_requests_total{instance="ill", verb="ADD", result="error"}', values: 0+1x20}
      - {series: 'ib_cni_dropped_packets_total{instance="ill", reason="no_path"}', values: 0+6000x20}
      - {series: 'up{job="ib-cni", instance="well", pod="old"}', values: 0x20}
      - {series: 'up{job="ib-cni", instance="well", pod="new"}', values: 1x20}
      - {series: 'ib_cni_partition_up{instance="well"}', values: 1x20}
      - {series: 'ib_cni_address_conflicts{instance="well"}', values: 0x20}
      - {series: 'ib_cni_requests_total{instance="well", verb="ADD", result="error"}', values: 0x10 1x10}
      - {series: 'ib_cni_dropped_packets_total{instance="well", reason="own_multicast"}', values: 0+6000x20}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{instance="ill"}', value: 5}
