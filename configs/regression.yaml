# Predicts values from small images by mean squared error. Pass --data.
model: resnet_regressor
task: regression
image_size: 28
channels: 3
base_batch_size: 32
epochs: 20
optimizer: adam
learning_rate: 0.001
reference_batch: 32
schedule: cosine
histogram_freq: 1
