# After the "mild" recipe of Composer's ResNet benchmark (github.com/mosaicml/examples). That resizes
# batches on the GPU at each update, where this crops at each epoch's size. It starts from Kaiming
# weights and random norm scales, where this starts from timm's.
description: ResNet-50 on ImageNet in 36 epochs, with BlurPool, BCE loss and progressive resizing
data: imagenet
exif_rotation: false
model: resnet50
blur_pool: true
train_image_size: 176
initial_image_size: 88
resizing_span: [0.4, 0.8]
crop_ratio: 0.965
micro_batch_size: 256
replicas: 8
epochs: 36
warmup_epochs: 8
decay_after_warmup: true
optimizer: sgdw
lr: 2.048
momentum: 0.875
weight_decay: 5.0e-4
independent_decay: true
decay_biases: true
bce_loss: true
label_smoothing: 0.08
ema_decay: 0.99309 # a half-life of 100 updates
precision: bfloat16
log_every: 100
