rule_files: [../alerts.yml]
evaluation_interval: 1h

tests:
  - name: A mean score that falls from 0.5 to 0.2 on the eighth day, beside a steady one and a rarely used one
    interval: 1h
    input_series:
      - series: rerankq_score_count{stage="bad"}
        values: 0+1000x216
      - series: rerankq_score_sum{stage="bad"}
        values: 0+500x191 96000+200x24
      - series: rerankq_score_count{stage="steady"}
        values: 0+1000x216
      - series: rerankq_score_sum{stage="steady"}
        values: 0+500x216
      - series: rerankq_score_count{stage="rare"}
        values: 0+10x216
      - series: rerankq_score_sum{stage="rare"}
        values: 0+5x191 960+2x24
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="RerankqScoreDrift", alertstate="firing"})
        eval_time: 8d
        exp_samples: []
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="RerankqScoreDrift", alertstate="firing"})
        eval_time: 9d
        exp_samples: [{ labels: '{stage="bad"}', value: 1 }]
