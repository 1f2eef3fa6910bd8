description: A small ResNet learns drawn shapes in under a minute on a CPU; needs no download
data: shapes
holdout: 0.2
model: resnet10t
image_size: 64
min_crop_area: 0.5
micro_batch_size: 32
epochs: 8
optimizer: adamw
lr: 0.002
weight_decay: 0.05
warmup_epochs: 1
decay_after_warmup: true
label_smoothing: 0.1
