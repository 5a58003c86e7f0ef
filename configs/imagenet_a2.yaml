# Procedure A2 of "ResNet strikes back" (Wightman, Touvron and Jégou, 2021). Pass --data.
# Not run in full. It aims at timm's 75.5 % top-1.
# The settings are checked against MMPretrain's port of the procedure, and against timm's LAMB.
model: resnet34
zero_init_residual: true
image_size: 224
channels: 3
center_crop: 0.95
interpolation: bicubic
crop: resized
flip: true
randaugment: 7
mixup: 0.1
cutmix: 1.0
repeats: 3
stochastic_depth: 0.05
loss: binary
binary_threshold: 0.2
base_batch_size: 2048
epochs: 300
optimizer: lamb
learning_rate: 0.005
reference_batch: 2048
epsilon: 1e-6
clip_norm: 1  # timm's LAMB has this built in.
weight_decay: 0.02
warmup: 0.0167  # 5 epochs.
schedule: cosine
