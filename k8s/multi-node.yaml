# python -m trainer.launch --image=resnet-trainer:latest --name=resnet --workers=4 --gpus=8 -- --config=imagenet --data=gs://my-bucket/imagenet --model_dir=gs://my-bucket/runs/resnet --batch_size=1024 --learning_rate=0.4 --warmup=0.055
apiVersion: v1
kind: ServiceAccount
metadata:
  name: resnet
  labels:
    app.kubernetes.io/name: resnet-trainer
    app.kubernetes.io/instance: resnet
---
apiVersion: v1
kind: Service
metadata:
  name: resnet
  labels:
    app.kubernetes.io/name: resnet-trainer
    app.kubernetes.io/instance: resnet
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: resnet-trainer
    app.kubernetes.io/instance: resnet
  ports:
  - name: workers
    port: 2222
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: resnet
  labels:
    app.kubernetes.io/name: resnet-trainer
    app.kubernetes.io/instance: resnet
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: resnet-trainer
      app.kubernetes.io/instance: resnet
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/name: resnet-trainer
          app.kubernetes.io/instance: resnet
---
apiVersion: batch/v1
kind: Job
metadata:
  name: resnet
  labels:
    app.kubernetes.io/name: resnet-trainer
    app.kubernetes.io/instance: resnet
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 12
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
    - action: Ignore
      onPodConditions:
      - type: DisruptionTarget
        status: 'True'
    - action: Ignore
      onExitCodes:
        containerName: main
        operator: In
        values:
        - 75
    - action: FailJob
      onExitCodes:
        containerName: main
        operator: In
        values:
        - 2
        - 3
  template:
    metadata:
      labels:
        app.kubernetes.io/name: resnet-trainer
        app.kubernetes.io/instance: resnet
    spec:
      serviceAccountName: resnet
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: main
        image: resnet-trainer:latest
        command:
        - python
        - -m
        - trainer.supervise
        args:
        - --config=imagenet
        - --data=gs://my-bucket/imagenet
        - --model_dir=gs://my-bucket/runs/resnet
        - --batch_size=1024
        - --learning_rate=0.4
        - --warmup=0.055
        - --join_timeout=1800
        - --cache_limit=28672MiB
        env:
        - name: HOME
          value: /tmp
        - name: XDG_CACHE_HOME
          value: /cache
        - name: TFDS_DATA_DIR
          value: /cache/tfds
        - name: NCCL_DEBUG
          value: WARN
        - name: NCCL_SOCKET_NTHREADS
          value: '4'
        - name: NCCL_NSOCKS_PERTHREAD
          value: '4'
        - name: TF_CONFIG
          value: '{"cluster": {"worker": ["resnet-0.resnet:2222", "resnet-1.resnet:2222", "resnet-2.resnet:2222", "resnet-3.resnet:2222"]}}'
        resources:
          requests:
            cpu: '56'
            memory: '196608Mi'
            ephemeral-storage: '36864Mi'
            nvidia.com/gpu: 8
          limits:
            memory: '196608Mi'
            ephemeral-storage: '36864Mi'
            nvidia.com/gpu: 8
        volumeMounts:
        - name: cache
          mountPath: /cache
        - name: tmp
          mountPath: /tmp
        - name: shm
          mountPath: /dev/shm
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
      volumes:
      - name: cache
        emptyDir: {}
      - name: tmp
        emptyDir: {}
      - name: shm
        emptyDir:
          medium: Memory
      tolerations:
      - key: nvidia.com/gpu
        operator: Exists
        effect: NoSchedule
      subdomain: resnet
      restartPolicy: Never
