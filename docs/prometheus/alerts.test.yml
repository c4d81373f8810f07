# Run by `promtool test rules`. All is well for ten minutes; by the twentieth, each alert must have fired.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="oncewire", instance="a:9400"}', values: 1x9 0x20 }
    alert_rule_test:
      - { alertname: OncewireDown, eval_time: 9m }
      - alertname: OncewireDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: critical, job: oncewire, instance: "a:9400" }
            exp_annotations: { summary: "a:9400 does not answer scrapes." }

  - interval: 1m
    input_series:
      - { series: 'oncewire_healthy{node="n"}', values: 1x9 0x20 }
    alert_rule_test:
      - { alertname: OncewireUnhealthy, eval_time: 9m }
      - alertname: OncewireUnhealthy
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, node: "n" }
            exp_annotations: { summary: "Something is wrong with n: its /healthz says what." }

  - interval: 1m
    input_series:
      - { series: 'oncewire_accept_failing{node="n"}', values: 0x9 1x20 }
    alert_rule_test:
      - { alertname: OncewireOutOfDescriptors, eval_time: 9m }
      - alertname: OncewireOutOfDescriptors
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: critical, node: "n" }
            exp_annotations: { summary: "n can accept no link." }

  - interval: 1m
    input_series:
      - { series: 'oncewire_consumer_stalled{consumer="c", producer="p", cause="halted"}', values: 0x9 1x20 }
      - { series: 'oncewire_consumer_stalled{consumer="c", producer="p", cause="slow sink"}', values: 1x30 }
    alert_rule_test:
      - { alertname: OncewireConsumerHalted, eval_time: 9m }
      - alertname: OncewireConsumerHalted
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: critical, consumer: c, producer: p, cause: halted }
            exp_annotations: { summary: "c has halted in p, and waits for an operator." }

  - interval: 1m
    input_series:
      - { series: 'oncewire_consumer_lag_seconds{consumer="c", producer="p", side="holder"}', values: 1x9 90x20 }
    alert_rule_test:
      - { alertname: OncewireConsumerLagging, eval_time: 9m }
      - alertname: OncewireConsumerLagging
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, consumer: c, producer: p, side: holder }
            exp_annotations: { summary: "c is over a minute behind p." }

  - interval: 1m
    input_series:
      - { series: 'oncewire_sink_failing{consumer="c"}', values: 0x9 1x20 }
    alert_rule_test:
      - { alertname: OncewireSinkFailing, eval_time: 9m }
      - alertname: OncewireSinkFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: critical, consumer: c }
            exp_annotations: { summary: "The file or database of c does not work." }

  - interval: 1m
    input_series:
      - { series: 'oncewire_parked_ops{consumer="c"}', values: 0x9 3x20 }
    alert_rule_test:
      - { alertname: OncewireOpsParked, eval_time: 9m }
      - alertname: OncewireOpsParked
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, consumer: c }
            exp_annotations: { summary: "c has parked ops." }

  - interval: 1m
    input_series:
      - { series: 'oncewire_ring_pinned_bytes{producer="p"}', values: 10x9 90x20 }
      - { series: 'oncewire_ring_capacity_bytes{producer="p"}', values: 100x30 }
    alert_rule_test:
      - { alertname: OncewireRingFilling, eval_time: 9m }
      - alertname: OncewireRingFilling
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: critical, producer: p }
            exp_annotations: { summary: "The ring of p is nearly full, and appends will wait." }

  - interval: 1m
    input_series:
      - { series: 'oncewire_outbox_failing{producer="p"}', values: 0x9 1x20 }
    alert_rule_test:
      - { alertname: OncewireOutboxFailing, eval_time: 9m }
      - alertname: OncewireOutboxFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: critical, producer: p }
            exp_annotations: { summary: "The outbox of p sends nothing new." }

  - interval: 1m
    input_series:
      - { series: 'oncewire_outbox_lag_seconds{producer="p"}', values: 0x9 90x20 }
    alert_rule_test:
      - { alertname: OncewireOutboxLagging, eval_time: 9m }
      - alertname: OncewireOutboxLagging
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, producer: p }
            exp_annotations: { summary: "The outbox of p is over a minute behind." }

  - interval: 1m
    input_series:
      - { series: 'oncewire_outbox_unserved_rows{producer="p"}', values: 0x9 5x20 }
    alert_rule_test:
      - { alertname: OncewireRowsUnserved, eval_time: 9m }
      - alertname: OncewireRowsUnserved
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, producer: p }
            exp_annotations: { summary: "Nobody serves the outbox rows of p." }

  - interval: 1m
    input_series:
      - { series: 'oncewire_queue_oldest_job_seconds{queue="q"}', values: 90x30 }
      - { series: 'oncewire_queue_workers{queue="q"}', values: 1x9 0x20 }
    alert_rule_test:
      - { alertname: OncewireJobsWithoutWorker, eval_time: 9m }
      - alertname: OncewireJobsWithoutWorker
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: critical, queue: q }
            exp_annotations: { summary: "Jobs wait in q, which has no worker." }

  - interval: 1m
    input_series:
      - { series: 'oncewire_queue_jobs{queue="q", state="dead"}', values: 0x9 1x20 }
      - { series: 'oncewire_queue_jobs{queue="q", state="waiting"}', values: 7x30 }
    alert_rule_test:
      - { alertname: OncewireDeadLetters, eval_time: 9m }
      - alertname: OncewireDeadLetters
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, queue: q, state: dead }
            exp_annotations: { summary: "q has dead letters: `oncewire dead` lists them." }

  - interval: 1m
    input_series:
      - { series: 'oncewire_certificate_remaining_seconds{node="n", of="authority"}', values: 1296000x9 1123200x20 }
    alert_rule_test:
      - { alertname: OncewireCertificateExpiring, eval_time: 9m }
      - alertname: OncewireCertificateExpiring
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, node: "n", of: authority }
            exp_annotations: { summary: "The authority certificate of n expires within 14 days." }

  - interval: 1m
    input_series:
      - { series: 'oncewire_reconnects_total{node="n"}', values: 0x9 0+5x20 }
    alert_rule_test:
      - { alertname: OncewireLinkFlapping, eval_time: 9m }
      - alertname: OncewireLinkFlapping
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, node: "n" }
            exp_annotations: { summary: "The links of n keep dropping." }

  - interval: 1m
    input_series:
      - { series: 'oncewire_denials_total{node="n"}', values: 4x14 5x15 }
    alert_rule_test:
      - { alertname: OncewirePeerDenied, eval_time: 9m }
      - alertname: OncewirePeerDenied
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, node: "n" }
            exp_annotations: { summary: "A rule has denied something on a link of n." }
