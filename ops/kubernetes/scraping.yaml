apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: rerankq
  labels:
    # kube-prometheus-stack ignores a PodMonitor unless this is the name of its Helm release.
    release: kube-prometheus-stack
spec:
  jobLabel: app
  selector:
    matchLabels: { app: rerankq }
  podMetricsEndpoints:
    - { port: http, interval: 15s }
