# python -m trainer.launch --image=resnet-trainer:latest --name=resnet-one-node --gpus=8 -- --config=imagenet --data=gs://my-bucket/imagenet --model_dir=gs://my-bucket/runs/one-node
apiVersion: v1
kind: ServiceAccount
metadata:
  name: resnet-one-node
  labels:
    app.kubernetes.io/name: resnet-trainer
    app.kubernetes.io/instance: resnet-one-node
---
apiVersion: batch/v1
kind: Job
metadata:
  name: resnet-one-node
  labels:
    app.kubernetes.io/name: resnet-trainer
    app.kubernetes.io/instance: resnet-one-node
spec:
  completionMode: Indexed
  completions: 1
  parallelism: 1
  backoffLimit: 3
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
        app.kubernetes.io/instance: resnet-one-node
    spec:
      serviceAccountName: resnet-one-node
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
        - --model_dir=gs://my-bucket/runs/one-node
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
      restartPolicy: Never
