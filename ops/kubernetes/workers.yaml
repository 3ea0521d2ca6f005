apiVersion: v1
kind: Namespace
metadata:
  name: rerankq
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rerankq
spec:
  selector:
    matchLabels: { app: rerankq }
  strategy:
    # One at a time and in place, so that an update needs no spare GPU.
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  progressDeadlineSeconds: 1800
  template:
    metadata:
      labels: { app: rerankq }
    spec:
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      # A Service's name would otherwise become RERANKQ_* variables, which are settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: worker
          image: rerankq
          # With --gpus, a pod that cannot use its GPU fails instead of running on the CPU.
          args: [serve, --config, /etc/rerankq/rerankq.toml, --gpus, all]
          env:
            - name: OMP_NUM_THREADS
              valueFrom:
                resourceFieldRef: { resource: requests.cpu }
          envFrom:
            # For HF_TOKEN, RERANKQ_KAFKA__SASL_PASSWORD and the like.
            - secretRef: { name: rerankq, optional: true }
          ports:
            - { name: http, containerPort: 8080 }
          resources:
            requests: { cpu: "4", memory: 12Gi }
            limits: { memory: 12Gi, nvidia.com/gpu: 1 }
          # A first start downloads the models and compiles them.
          startupProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            failureThreshold: 240
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            timeoutSeconds: 5
          # Not /readyz: restarting a worker does not bring Kafka back.
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/rerankq, readOnly: true }
            - { name: cache, mountPath: /home/rerankq/.cache }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: config, configMap: { name: rerankq } }
        - { name: cache, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rerankq
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: rerankq }
