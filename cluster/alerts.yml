# Prometheus alert rules. docs/operations.md says what to do for each.
groups:
  - name: lockstep
    rules:
      - alert: LockstepUnreachable
        expr: up == 0 and on (job, instance) last_over_time(lockstep_build_info[1d])
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Prometheus cannot scrape {{ $labels.instance }}."
      - alert: LockstepNodeDown
        expr: lockstep_nodes_down > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $value }} other nodes."
      - alert: LockstepNotReady
        expr: lockstep_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot serve linearizable requests, or is still catching up."
      - alert: LockstepNoLeader
        expr: lockstep_leaderless_replicas > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} replicas on {{ $labels.instance }} have no leader, so their shards refuse writes."
      - alert: LockstepReplicaLag
        expr: lockstep_raft_lag_entries > 10000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A replica trails a leader on {{ $labels.instance }} by {{ $value }} entries."
      - alert: LockstepFrequentElections
        expr: increase(lockstep_raft_elections_total[10m]) > 3 * (lockstep_replicas + 1)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Leadership keeps moving to {{ $labels.instance }}."
      - alert: LockstepSlowDisk
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(lockstep_raft_fsync_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The log on {{ $labels.instance }} takes {{ $value | humanizeDuration }} to sync, at p99."
      - alert: LockstepDiskFilling
        expr: predict_linear(lockstep_disk_free_bytes[1h], 6 * 3600) < 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "At this rate the disk of {{ $labels.instance }} is full within six hours."
      - alert: LockstepDiskFull
        expr: lockstep_disk_full == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The disk of {{ $labels.instance }} is down to its reserve."
      - alert: LockstepDamagedReplica
        expr: lockstep_damaged_replicas > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} replicas on {{ $labels.instance }} are set aside and have not been rebuilt."
      - alert: LockstepCompactionBehind
        expr: lockstep_compaction_debt_bytes > 0.5 * lockstep_stored_bytes and lockstep_compaction_debt_bytes > 1e9
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Compaction on {{ $labels.instance }} is {{ $value | humanize1024 }}B behind."
      - alert: LockstepFeedBehind
        expr: max by (table, feed) (lockstep_feed_lag_seconds) > 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Feed {{ $labels.feed }} of table {{ $labels.table }} is {{ $value | humanizeDuration }} behind, and keeps all history since."
      - alert: LockstepRecallLow
        expr: min(lockstep_vector_recall) < 0.95
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "A vector index finds only {{ $value | humanizePercentage }} of the nearest rows."
      - alert: LockstepRequestsFailing
        expr: sum by (instance) (rate(lockstep_requests_total{code=~"overloaded|unavailable|internal"}[5m])) > 0.01 * sum by (instance) (rate(lockstep_requests_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the requests to {{ $labels.instance }} fail on the server's side."
