# ResNet-34 from scratch on Imagenette, scored at 96 px: pass --data. Measured in docs/speed.md.
defaults: fast
model: resnet34
epochs: 2.5
image_size: 80
test_size: 96
start_size: 0.6  # 48, 64, then 80 px.
resize_at: [0.4, 0.7]
shallow_until: 0.9
