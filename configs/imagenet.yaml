# The paper's SGD (He et al., 2015) in its customary 90-epoch form, with the warm-up that large
# batches need (Goyal et al., 2017). Pass --data.
# Not run in full. It aims at torchvision's 73.3 % top-1.
model: resnet34
image_size: 224
channels: 3
crop: resized
flip: true
base_batch_size: 256
epochs: 90
optimizer: sgd
learning_rate: 0.1
reference_batch: 256
momentum: 0.9
schedule: step
decay_at: [0.333333, 0.666667]
weight_decay: 0.0001
weight_decay_on: all
