# A short ImageNet run with Adam, validated after each epoch. Pass --data. Not run in full.
model: resnet34
image_size: 224
channels: 3
crop: resized
flip: true
base_batch_size: 256
epochs: 10
optimizer: adam
learning_rate: 0.001
reference_batch: 256
schedule: cosine
weight_decay: 0.0002  # The gradient of an L2 penalty of 0.0001.
weight_decay_on: conv_kernels
eval_freq: 1
