# kubectl apply -k ops/kubernetes. Needs NVIDIA's device plugin, KEDA and the Prometheus Operator.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: rerankq
resources:
  - workers.yaml
  - scaling.yaml
  - scraping.yaml
images:
  - name: rerankq
    newName: rerankq # Where you pushed the cuda target of ops/Dockerfile.
    newTag: 0.1.0-cuda
configMapGenerator:
  - name: rerankq
    files: [rerankq.toml]
