cache_dir: null
data: images
task: classification
target_columns: null
holdout: 0.25
seed: 0
batch_size: 256
image_size: 8
channels: 3
mean: [66.5286, 66.5286, 66.5286]
std: [82.7178, 82.7178, 82.7178]
crop: resized
min_crop_area: 0.08
crop_padding: 1
flip: true
center_crop: 0.875
interpolation: bilinear
repeats: 1
randaugment: 0.0
randaugment_ops: 2
color_jitter: 0.0
random_erasing: 0.0
mixup: 0.0
cutmix: 0.0
defaults: classic
model:
  stem: {kernel: 3, width: 8, stride: 2, padded: true, normalize: true, max_pool: false}
  stages:
  - {blocks: 1, width: 8, stride: 1}
  - {blocks: 1, width: 16, stride: 2}
  block: basic
  kernel: 3
  shortcut: project
  normalize: true
  relu_after_sum: true
  head: pool
weights: null
freeze: false
zero_init_residual: false
epochs: null
steps: 40
optimizer: sgd
learning_rate: 0.1
reference_batch: 256
head_rate: 1.0
momentum: 0.9
nesterov: false
beta2: 0.999
epsilon: 1.0e-08
schedule: step
warmup: 0.0
decay_at: [0.333333, 0.666667]
decay_factor: 0.1
weight_decay: 0.0001
weight_decay_on: all
loss: softmax
binary_threshold: 0.0
label_smoothing: 0.0
stochastic_depth: 0.0
ema_decay: 0.0
clip_norm: 0.0
start_size: 1.0
resize_at: [0.5, 0.8]
shallow_until: 0.0
gentle_crops: false
test_size: null
sync_bn: false
precision: float32
strategy: auto
cpu_replicas: 1
accumulation_steps: 1
xla: false
hang_timeout: 600.0
join_timeout: null
model_dir: imagenet
log_steps: 1
eval_freq: 0
histogram_freq: 0
profile: false
checkpoint_steps: 0
checkpoint_seconds: 120.0
