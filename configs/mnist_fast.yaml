# resnet_mnist in about two epochs: pass --data with MNIST's IDX files. Measured in docs/results.md.
defaults: fast
model: resnet_mnist
epochs: 2.25
momentum: 0.75
crop: pad
crop_padding: 2
flip: false
