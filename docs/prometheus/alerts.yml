# Alerts for the metrics of `oncewire --metrics`. Add this file to `rule_files`, and call the scrape job `oncewire`.
groups:
  - name: oncewire
    rules:
      - alert: OncewireDown
        expr: up{job="oncewire"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      - alert: OncewireUnhealthy
        expr: oncewire_healthy == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Something is wrong with {{ $labels.node }}: its /healthz says what."

      - alert: OncewireOutOfDescriptors
        expr: oncewire_accept_failing == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.node }} can accept no link."

      - alert: OncewireConsumerHalted
        expr: oncewire_consumer_stalled{cause="halted"} == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.consumer }} has halted in {{ $labels.producer }}, and waits for an operator."

      - alert: OncewireConsumerLagging
        expr: oncewire_consumer_lag_seconds{side="holder"} > 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.consumer }} is over a minute behind {{ $labels.producer }}."

      - alert: OncewireSinkFailing
        expr: oncewire_sink_failing == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The file or database of {{ $labels.consumer }} does not work."

      - alert: OncewireOpsParked
        expr: oncewire_parked_ops > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.consumer }} has parked ops."

      - alert: OncewireRingFilling
        expr: oncewire_ring_pinned_bytes / oncewire_ring_capacity_bytes > 0.8
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The ring of {{ $labels.producer }} is nearly full, and appends will wait."

      - alert: OncewireOutboxFailing
        expr: oncewire_outbox_failing == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The outbox of {{ $labels.producer }} sends nothing new."

      - alert: OncewireOutboxLagging
        expr: oncewire_outbox_lag_seconds > 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The outbox of {{ $labels.producer }} is over a minute behind."

      - alert: OncewireRowsUnserved
        expr: oncewire_outbox_unserved_rows > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Nobody serves the outbox rows of {{ $labels.producer }}."

      - alert: OncewireJobsWithoutWorker
        expr: oncewire_queue_oldest_job_seconds > 60 and oncewire_queue_workers == 0
        labels: { severity: critical }
        annotations:
          summary: "Jobs wait in {{ $labels.queue }}, which has no worker."

      - alert: OncewireDeadLetters
        expr: oncewire_queue_jobs{state="dead"} > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.queue }} has dead letters: `oncewire dead` lists them."

      - alert: OncewireCertificateExpiring
        expr: oncewire_certificate_remaining_seconds / 86400 < 14
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.of }} certificate of {{ $labels.node }} expires within 14 days."

      - alert: OncewireLinkFlapping
        expr: increase(oncewire_reconnects_total[10m]) > 20
        labels: { severity: warning }
        annotations:
          summary: "The links of {{ $labels.node }} keep dropping."

      - alert: OncewirePeerDenied
        expr: increase(oncewire_denials_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A rule has denied something on a link of {{ $labels.node }}."
