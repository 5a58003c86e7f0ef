# What the bare command runs: ResNet-34 on the built-in sample. Measured in docs/results.md.
data: sample
model: resnet34
zero_init_residual: true
crop: none
base_batch_size: 96
epochs: 3
optimizer: sgd
nesterov: true
learning_rate: 0.05
reference_batch: 96
warmup: 0.15
schedule: linear
weight_decay: 0.0005
label_smoothing: 0.1
