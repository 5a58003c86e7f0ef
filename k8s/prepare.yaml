# python -m trainer.launch --image=resnet-trainer:latest --name=resnet-prepare --job=prepare --cpus=32 --memory_gb=32 -- --data=gs://my-bucket/ilsvrc2012 --output=gs://my-bucket/imagenet
apiVersion: v1
kind: ServiceAccount
metadata:
  name: resnet-prepare
  labels:
    app.kubernetes.io/name: resnet-trainer
    app.kubernetes.io/instance: resnet-prepare
---
apiVersion: batch/v1
kind: Job
metadata:
  name: resnet-prepare
  labels:
    app.kubernetes.io/name: resnet-trainer
    app.kubernetes.io/instance: resnet-prepare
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
        app.kubernetes.io/instance: resnet-prepare
    spec:
      serviceAccountName: resnet-prepare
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
        - pipeline.prepare
        args:
        - --data=gs://my-bucket/ilsvrc2012
        - --output=gs://my-bucket/imagenet
        - --cache_limit=28672MiB
        env:
        - name: HOME
          value: /tmp
        - name: XDG_CACHE_HOME
          value: /cache
        - name: TFDS_DATA_DIR
          value: /cache/tfds
        - name: CUDA_VISIBLE_DEVICES
          value: '-1'
        resources:
          requests:
            cpu: '32'
            memory: '32768Mi'
            ephemeral-storage: '36864Mi'
          limits:
            memory: '32768Mi'
            ephemeral-storage: '36864Mi'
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
      restartPolicy: Never
