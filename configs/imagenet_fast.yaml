# Muon with progressive resizing, for about a quarter of the classic recipe's arithmetic. Pass --data.
# It has no shallow_until, which does not pay in long runs.
# Not run in full, and not tuned on ImageNet. It aims at torchvision's 73.3 % top-1.
model: resnet34
zero_init_residual: true
image_size: 192
start_size: 0.667  # 128, 160, then 192 px.
resize_at: [0.6, 0.8]
channels: 3
crop: resized
flip: true
base_batch_size: 1024
epochs: 48
optimizer: muon
learning_rate: 0.02
reference_batch: 1024
weight_decay: 0.02
warmup: 0.02
schedule: linear
label_smoothing: 0.1
