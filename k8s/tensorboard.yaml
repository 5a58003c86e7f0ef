# python -m trainer.launch --image=resnet-trainer:latest --name=resnet-tensorboard --job=tensorboard -- --logdir=gs://my-bucket/runs
apiVersion: v1
kind: ServiceAccount
metadata:
  name: resnet-tensorboard
  labels:
    app.kubernetes.io/name: resnet-trainer
    app.kubernetes.io/instance: resnet-tensorboard
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: resnet-tensorboard
  labels:
    app.kubernetes.io/name: resnet-trainer
    app.kubernetes.io/instance: resnet-tensorboard
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: resnet-trainer
      app.kubernetes.io/instance: resnet-tensorboard
  template:
    metadata:
      labels:
        app.kubernetes.io/name: resnet-trainer
        app.kubernetes.io/instance: resnet-tensorboard
    spec:
      serviceAccountName: resnet-tensorboard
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
        - trainer.tensorboard
        args:
        - --logdir=gs://my-bucket/runs
        - --host=127.0.0.1
        - --port=6006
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
            cpu: '0.25'
            memory: '2048Mi'
            ephemeral-storage: '1024Mi'
          limits:
            memory: '2048Mi'
            ephemeral-storage: '1024Mi'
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
