# For any data set and any network. It is the default for up to 100,000 images.
# Tuned on hold-outs of Imagenette and MNIST. What it reaches is in docs/speed.md.
optimizer: muon
learning_rate: 0.07
reference_batch: 128
momentum: 0.85
weight_decay: 0.02
warmup: 0.03
schedule: linear
label_smoothing: 0.1
start_size: 0.5
shallow_until: 0.7  # In a short run. Longer ones get less: see docs/training.md.
gentle_crops: true
