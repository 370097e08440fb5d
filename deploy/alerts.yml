# Prometheus alert rules. Scrape each deployment, including standbys, as one job whose name starts with `replicate`.
groups:
  - name: replicate
    rules:
      - alert: ReplicateDown
        expr: max by (job) (up{job=~"replicate.*"}) == 0 or absent(up{job=~"replicate.*"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No replicate process is responding, so the targets are not being updated.
          description: Read the end of the log. Exit status 2 indicates an invalid mapping, URL or privilege.

      - alert: ReplicateProcessDown
        expr: up{job=~"replicate.*"} == 0 and on (job) max by (job) (up) == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is not responding."
          description: Another process is running, but it may have no standby. Read the log of the failed process.

      - alert: ReplicateNoLeader
        expr: max by (job, target) (replicate_leader) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No process holds the lease of target {{ $labels.target }}.
          description: The lease is stored in the target. Check that the target is up and accepts writes.

      - alert: ReplicateStalled
        expr: max by (job, target) (replicate_stalled and replicate_leader == 1) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Replication to target {{ $labels.target }} is making no progress.
          description: /healthz names the failing server or query. The lane catches up automatically once that recovers.

      - alert: ReplicateLagging
        expr: max by (job, target) (replicate_lag_seconds) > 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Target {{ $labels.target }} is {{ $value | humanizeDuration }} behind.
          description: Look for a large transaction on the source, or a slow target.

      - alert: ReplicateOutputStopped
        expr: max by (job, target, mapping) (replicate_output_state{state="stopped"}) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Mapping {{ $labels.mapping }} has stopped on target {{ $labels.target }}.
          description: "`replicate status` shows the reason. Fix the table or the mapping, and the output catches up automatically."

      - alert: ReplicateDeadLetters
        expr: sum by (job, target, mapping) (replicate_dead_letters) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Mapping {{ $labels.mapping }} has {{ $value }} dead letters on target {{ $labels.target }}.
          description: "`replicate dead-letters list` shows the errors. Fix the cause, then run `replicate dead-letters replay`."

      - alert: ReplicateAuditMismatches
        expr: sum by (job, target, mapping) (increase(replicate_audit_mismatches_total[1h])) > 0
        labels: { severity: warning }
        annotations:
          summary: The audit has repaired wrong entries of mapping {{ $labels.mapping }} on target {{ $labels.target }}.
          description: The log names the entries. Look for another client that writes them, or for writes that bypass the binlog.

      # The limit must exceed both the audit's interval and the time that one pass over all outputs takes.
      - alert: ReplicateAuditOverdue
        expr: time() - max by (job, target, mapping, output) (replicate_audit_completed_timestamp_seconds) > 3 * 86400
        labels: { severity: warning }
        annotations:
          summary: Mapping {{ $labels.mapping }} was last audited {{ $value | humanizeDuration }} ago on target {{ $labels.target }}.
          description: Look for audit failures in the log, or raise `max_rows_per_second` in [audit].

      - alert: ReplicateReloadFailed
        expr: replicate_reload_failed == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot reload its mapping files, and is running the last valid mappings."
          description: A restart would fail. `replicate check` shows each error and its fix.

      - alert: ReplicateWarmingAgainAndAgain
        expr: sum by (job, target, mapping, output) (increase(replicate_warms_total[1h])) > 3 unless on (job, target, output) replicate_query_last_run_timestamp_seconds
        labels: { severity: warning }
        annotations:
          summary: Mapping {{ $labels.mapping }} is being warmed repeatedly on target {{ $labels.target }}.
          description: The log gives the reason for each warm. Look for a flushed target, a purged binlog, or repeated DDL.

      - alert: ReplicateQueryOverdue
        expr: time() - max by (job, target, mapping) (replicate_query_next_run_timestamp_seconds) > 900
        labels: { severity: warning }
        annotations:
          summary: The query of mapping {{ $labels.mapping }} is {{ $value | humanizeDuration }} overdue.
          description: The query is still running or is failing repeatedly. `replicate status` shows which.
