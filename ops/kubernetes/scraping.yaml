apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: rerankq
spec:
  jobLabel: app
  selector:
    matchLabels: { app: rerankq }
  podMetricsEndpoints:
    - { port: http, interval: 15s }
