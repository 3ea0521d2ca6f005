rule_files: [../alerts.yml]
evaluation_interval: 1m

tests:
  - name: A fleet with no ready worker, beside one that has lost only one
    interval: 1m
    input_series:
      - series: rerankq_ready{job="bad"}
        values: 0x30
      - series: rerankq_ready{job="good", worker="0"}
        values: 1x30
      - series: rerankq_ready{job="good", worker="1"}
        values: 0x5 1x25
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="RerankqNoWorkerReady", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{ labels: '{job="bad"}', value: 1 }]
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="RerankqWorkerNotReady", alertstate="firing"})
        eval_time: 25m
        exp_samples: [{ labels: '{job="bad"}', value: 1 }]

  - name: Every worker has gone
    interval: 1m
    input_series:
      - series: rerankq_ready{job="bad"}
        values: 1x2
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="RerankqNoWorkerReady", alertstate="firing"})
        eval_time: 2m
        exp_samples: []
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="RerankqNoWorkerReady", alertstate="firing"})
        eval_time: 15m
        exp_samples: [{ labels: '{}', value: 1 }]

  - name: A worker that keeps dying, beside one that died once
    interval: 1m
    input_series:
      - series: rerankq_worker_restarts_total{worker="0"}
        values: 0+1x30
      - series: rerankq_worker_restarts_total{worker="1"}
        values: 0x10 1x20
      - series: rerankq_worker_up{worker="0"}
        values: 0x30
      - series: rerankq_worker_up{worker="1"}
        values: 1x30
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="RerankqWorkerRestarting", alertstate="firing"})
        eval_time: 25m
        exp_samples: [{ labels: '{worker="0"}', value: 1 }]
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="RerankqWorkerNotReady", alertstate="firing"})
        eval_time: 25m
        exp_samples: [{ labels: '{worker="0"}', value: 1 }]

  - name: A model whose batches keep failing, beside one that failed once
    interval: 1m
    input_series:
      - series: rerankq_batch_splits_total{model="bad"}
        values: 0+1x20
      - series: rerankq_batch_splits_total{model="good"}
        values: 0x15 7x5
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="RerankqBatchesFailing", alertstate="firing"})
        eval_time: 18m
        exp_samples: [{ labels: '{model="bad"}', value: 1 }]

  - name: Each kind of bad result just above its limit in one job, and just below in another
    interval: 1m
    input_series:
      - series: rerankq_results_total{job="bad", traffic="live", status="ok", reason=""}
        values: 0+900x20
      - series: rerankq_results_total{job="bad", traffic="live", status="partial", reason="deadline"}
        values: 0+30x20
      - series: rerankq_results_total{job="bad", traffic="live", status="fallback", reason="deadline"}
        values: 0+30x20
      - series: rerankq_results_total{job="bad", traffic="live", status="partial", reason="model_error"}
        values: 0+20x20
      - series: rerankq_results_total{job="bad", traffic="live", status="error", reason="invalid_json"}
        values: 0+20x20
      - series: rerankq_deadline_misses_total{job="bad", traffic="live"}
        values: 0+20x20
      - series: rerankq_results_total{job="good", traffic="live", status="ok", reason=""}
        values: 0+950x20
      - series: rerankq_results_total{job="good", traffic="live", status="partial", reason="deadline"}
        values: 0+40x20
      - series: rerankq_results_total{job="good", traffic="live", status="partial", reason="model_error"}
        values: 0+5x20
      - series: rerankq_results_total{job="good", traffic="live", status="error", reason="invalid_json"}
        values: 0+5x20
      - series: rerankq_results_total{job="good", traffic="bulk", status="partial", reason="deadline"}
        values: 0+900x20
      - series: rerankq_deadline_misses_total{job="good", traffic="live"}
        values: 0+5x20
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="RerankqOverloaded", alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="RerankqOverloaded", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{ labels: '{job="bad"}', value: 1 }]
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="RerankqModelFailing", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{ labels: '{job="bad"}', value: 1 }]
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="RerankqUnusableRequests", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{ labels: '{job="bad"}', value: 1 }]
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="RerankqDeadlinesMissed", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{ labels: '{job="bad"}', value: 1 }]

  - name: A live backlog, beside a bulk one
    interval: 1m
    input_series:
      - series: rerankq_lag{job="bad", traffic="live"}
        values: 2000x15
      - series: rerankq_lag{job="good", traffic="bulk"}
        values: 900000x15
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="RerankqBacklog", alertstate="firing"})
        eval_time: 15m
        exp_samples: [{ labels: '{job="bad"}', value: 1 }]

  - name: A model that ignores its prompt, beside one that seldom does
    interval: 1m
    input_series:
      - series: rerankq_model_calls_total{model="bad"}
        values: 0+100x20
      - series: rerankq_repaired_replies_total{model="bad"}
        values: 0+20x20
      - series: rerankq_model_calls_total{model="good"}
        values: 0+100x20
      - series: rerankq_repaired_replies_total{model="good"}
        values: 0+5x20
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="RerankqRepliesNeedRepair", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{ labels: '{model="bad"}', value: 1 }]

  - name: A new suspect, beside an old one
    interval: 1m
    input_series:
      - series: rerankq_suspicious_winners_total{job="bad"}
        values: 0x5 1x5
      - series: rerankq_suspicious_winners_total{job="good"}
        values: 1x10
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="RerankqSuspiciousWinner", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{ labels: '{job="bad"}', value: 1 }]
