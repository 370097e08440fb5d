# Unit tests for alerts.yml, run with `promtool test rules`. Each case lists every alert that fires.
rule_files: [alerts.yml]
tests:
  - name: no alert fires for a healthy leader, standby and scheduled query
    interval: 1m
    input_series:
      - { series: 'up{job="replicate", instance="a"}', values: 1+0x30 }
      - { series: 'up{job="replicate", instance="b"}', values: 1+0x30 }
      - { series: 'replicate_leader{job="replicate", instance="a", target="redis"}', values: 1+0x30 }
      - { series: 'replicate_leader{job="replicate", instance="b", target="redis"}', values: 0+0x30 }
      - { series: 'replicate_stalled{job="replicate", instance="a", target="redis"}', values: 0+0x30 }
      - { series: 'replicate_lag_seconds{job="replicate", instance="a", target="redis"}', values: 0 90 90 0+0x27 }
      - { series: 'replicate_output_state{job="replicate", target="redis", mapping="q", state="live"}', values: 1+0x30 }
      - { series: 'replicate_warms_total{job="replicate", target="redis", output="q"}', values: 0+1x30 }
      - { series: 'replicate_query_last_run_timestamp_seconds{job="replicate", target="redis", output="q"}', values: 0+60x30 }
      - { series: 'replicate_query_next_run_timestamp_seconds{job="replicate", target="redis"}', values: 60+60x30 }
      - { series: 'replicate_audit_mismatches_total{job="replicate", target="redis", mapping="m", output="m"}', values: 4+0x30 }
      - { series: 'replicate_audit_completed_timestamp_seconds{job="replicate", target="redis", mapping="m", output="m"}', values: 0+0x30 }
    promql_expr_test:
      - &firing
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: []

  - name: ReplicateDown fires when no process is scraped
    interval: 1m
    input_series:
      - { series: 'up{job="other"}', values: 1+0x30 }
    promql_expr_test:
      - <<: *firing
        exp_samples: [{ labels: '{alertname="ReplicateDown"}', value: 1 }]

  - name: each failure fires its alert once
    interval: 1m
    input_series:
      - { series: 'up{job="replicate", instance="a"}', values: 1+0x30 }
      - { series: 'up{job="replicate", instance="b"}', values: 0+0x30 }
      - { series: 'replicate_leader{job="replicate", instance="a", target="redis"}', values: 1+0x30 }
      - { series: 'replicate_leader{job="replicate", instance="a", target="mongo"}', values: 0+0x30 }
      - { series: 'replicate_stalled{job="replicate", instance="a", target="redis"}', values: 1+0x30 }
      - { series: 'replicate_stalled{job="replicate", instance="a", target="mongo"}', values: 1+0x30 }
      - { series: 'replicate_lag_seconds{job="replicate", instance="a", target="redis"}', values: 0+60x30 }
      - { series: 'replicate_output_state{job="replicate", target="redis", mapping="m", state="stopped"}', values: 1+0x30 }
      - { series: 'replicate_dead_letters{job="replicate", target="redis", mapping="m"}', values: 2+0x30 }
      - { series: 'replicate_reload_failed{job="replicate", instance="a"}', values: 1+0x30 }
      - { series: 'replicate_warms_total{job="replicate", target="redis", output="m"}', values: 0+1x30 }
      - { series: 'replicate_query_next_run_timestamp_seconds{job="replicate", target="redis"}', values: 60+0x30 }
      - { series: 'replicate_audit_mismatches_total{job="replicate", target="redis", mapping="m", output="m"}', values: 0+0x10 3+0x19 }
      - { series: 'replicate_audit_completed_timestamp_seconds{job="replicate", target="redis", mapping="m", output="m"}', values: -300000+0x30 }
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - { labels: '{alertname="ReplicateProcessDown"}', value: 1 }
          - { labels: '{alertname="ReplicateNoLeader"}', value: 1 }
          - { labels: '{alertname="ReplicateStalled"}', value: 1 }
          - { labels: '{alertname="ReplicateLagging"}', value: 1 }
          - { labels: '{alertname="ReplicateOutputStopped"}', value: 1 }
          - { labels: '{alertname="ReplicateDeadLetters"}', value: 1 }
          - { labels: '{alertname="ReplicateAuditMismatches"}', value: 1 }
          - { labels: '{alertname="ReplicateAuditOverdue"}', value: 1 }
          - { labels: '{alertname="ReplicateReloadFailed"}', value: 1 }
          - { labels: '{alertname="ReplicateWarmingAgainAndAgain"}', value: 1 }
          - { labels: '{alertname="ReplicateQueryOverdue"}', value: 1 }
