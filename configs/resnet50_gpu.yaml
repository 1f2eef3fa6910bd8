# After torchvision's recipe for its IMAGENET1K_V2 weights (pytorch/vision issue 3995), without
# its random erasing, repeated augmentation and per-update weight average. That recipe mixes each
# batch by mixup or by cutmix; here every batch has mixup and half have cutmix too.
description: ResNet-50 on ImageNet for GPUs, trained at 176 pixels with TrivialAugment and mixing
data: imagenet
exif_rotation: false
model: resnet50
train_image_size: 176
crop_ratio: 0.965
auto_augment: trivial
mixup_alpha: 0.2
cutmix_lambda_high: 1.0
cutmix_disable_prob: 0.5
micro_batch_size: 128
replicas: 8
epochs: 600
optimizer: sgd
lr: 0.5
momentum: 0.9
weight_decay: 2.0e-5
label_smoothing: 0.1
warmup_epochs: 5
decay_after_warmup: true
precision: bfloat16
log_every: 100
