# After a change: promtool test rules ops/prometheus/tests/*
groups:
  - name: rerankq
    rules:
      - record: job_status_reason:rerankq_live_results:share5m
        expr: |
          sum by (job, status, reason) (rate(rerankq_results_total{traffic="live"}[5m]))
            / on (job) group_left sum by (job) (rate(rerankq_results_total{traffic="live"}[5m]))

      - record: job_stage:rerankq_score:mean1d
        expr: |
          sum by (job, pipeline, stage) (increase(rerankq_score_sum[1d]))
            / (sum by (job, pipeline, stage) (increase(rerankq_score_count[1d])) > 1000)

      - alert: RerankqNoWorkerReady
        expr: sum by (job) (rerankq_ready) == 0 or absent(rerankq_ready)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No worker is answering requests. Check Kafka and the workers' logs.

      - alert: RerankqWorkerNotReady
        expr: rerankq_worker_up == 0 or rerankq_ready == 0
        for: 20m
        labels: { severity: warning }
        annotations:
          summary: A worker cannot start, or has lost Kafka. Check its log.

      - alert: RerankqWorkerRestarting
        expr: increase(rerankq_worker_restarts_total[30m]) >= 3
        labels: { severity: warning }
        annotations:
          summary: A worker keeps restarting. Check its log and its GPU.

      - alert: RerankqOverloaded
        expr: sum by (job) (job_status_reason:rerankq_live_results:share5m{reason="deadline"}) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over 5% of rankings are cut short by their deadlines. Add workers, or lower a stage's depth.

      - alert: RerankqModelFailing
        expr: sum by (job) (job_status_reason:rerankq_live_results:share5m{reason=~"model_error|internal"}) > 0.01
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: A model or a worker fails on over 1% of requests. The log has the cause.

      - alert: RerankqBatchesFailing
        expr: sum by (job, model) (increase(rerankq_batch_splits_total[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: A model's batches keep failing and being halved. If the log says that memory ran out, lower batch_tokens.

      - alert: RerankqUnusableRequests
        expr: sum by (job) (job_status_reason:rerankq_live_results:share5m{status="error", reason!="internal"}) > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over 1% of requests are refused. They are in the dead-letter topic, with their causes.

      - alert: RerankqDeadlinesMissed
        expr: |
          sum by (job) (rate(rerankq_deadline_misses_total{traffic="live"}[5m]))
            / sum by (job) (rate(rerankq_results_total{traffic="live"}[5m])) > 0.01
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: Over 1% of results are late. Check the latency by phase, and the clocks.

      - alert: RerankqBacklog
        expr: sum by (job) (rerankq_lag{traffic="live"}) > 1000
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over 1,000 live requests are unanswered. Add workers, or move batch jobs to the bulk topic.

      - alert: RerankqRepliesNeedRepair
        expr: |
          sum by (job, model) (rate(rerankq_repaired_replies_total[15m]))
            / sum by (job, model) (rate(rerankq_model_calls_total[15m])) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Over 10% of a model's replies need repair, so it is not following its prompt.

      - alert: RerankqScoreDrift
        # Against the same weekday, since weekends bring other queries.
        expr: abs(job_stage:rerankq_score:mean1d - job_stage:rerankq_score:mean1d offset 7d) > 0.1
        for: 1h
        labels: { severity: info }
        annotations:
          summary: A stage's mean score has moved since last week. Check its threshold with `rerankq eval`.

      - alert: RerankqSuspiciousWinner
        expr: sum by (job) (increase(rerankq_suspicious_winners_total[1h])) > 0
        labels: { severity: info }
        annotations:
          summary: A document is ranked first for very many different queries. Its id is in the log.
