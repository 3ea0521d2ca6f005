# The trigger that asks for the most pods wins.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: rerankq
spec:
  scaleTargetRef:
    name: rerankq
  minReplicaCount: 2
  maxReplicaCount: 12 # Workers beyond the number of partitions would be idle.
  advanced:
    horizontalPodAutoscalerConfig:
      # A new pod takes minutes to help, and each change is a rebalance.
      behavior:
        scaleUp:
          policies: [{ type: Pods, value: 2, periodSeconds: 180 }]
        scaleDown:
          stabilizationWindowSeconds: 900
          policies: [{ type: Pods, value: 1, periodSeconds: 300 }]
  triggers:
    # Requests with no deadline queue up. Work in flight counts as lag, so the threshold is above that.
    - name: lag
      type: kafka
      metadata:
        bootstrapServers: kafka.kafka.svc:9092
        consumerGroup: rerankq
        topic: rerank.requests
        offsetResetPolicy: earliest
        lagThreshold: "1000"
    # Requests with a deadline never queue up: their rankings get shallower.
    - name: degraded
      type: prometheus
      metricType: Value
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        threshold: "0.02"
        # Otherwise KEDA reads workers that are not scraped as idle, and removes them.
        ignoreNullValues: "false"
        # At least one result a second is assumed, so that silence gives 0 and not NaN.
        # The share must last two minutes, since a model server that hangs looks like overload at first.
        query: |
          min_over_time((
            sum(rate(rerankq_results_total{job="rerankq", traffic="live", reason="deadline"}[1m]))
              / clamp_min(sum(rate(rerankq_results_total{job="rerankq", traffic="live"}[1m])), 1)
          )[2m:5s])
    # Both of those are 0 while there are enough pods. This one keeps them from being taken away again.
    - name: busy
      type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        threshold: "0.7"
        ignoreNullValues: "false"
        # A worker has no busy time before its first forward pass, or if all its models are remote.
        query: |
          sum(rate(rerankq_device_busy_seconds_total{job="rerankq"}[2m]))
            or 0 * sum(rerankq_ready{job="rerankq"})
