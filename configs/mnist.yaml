# A small residual network on MNIST: pass --data with its IDX files. Measured in docs/results.md.
model: resnet_mnist
crop: none
flip: false
base_batch_size: 128
epochs: 10
optimizer: adam
learning_rate: 0.001
reference_batch: 128
warmup: 0.02
schedule: cosine
