# The paper's CIFAR-10 training (He et al., 2015), with a warm-up. Pass --data, such as tfds:cifar10.
# Not run in full. It aims at the paper's error of 8.75 %, or 6.97 % with --model=resnet56.
model: resnet20
image_size: 32
crop: pad
crop_padding: 4
flip: true
base_batch_size: 128
epochs: 164  # 64,000 steps over 50,000 images.
optimizer: sgd
learning_rate: 0.1
reference_batch: 128
momentum: 0.9
schedule: step
decay_at: [0.5, 0.75]
weight_decay: 0.0001
weight_decay_on: all
