description: Adapt a pretrained model to your own images, from a few hundred up
model: facebook/dinov2-small
fallback_model: resnet50.a1_in1k
pretrained: true
holdout: 0.15
auto_settings: [resize_mode, image_size, class_balance, best_metric,
  linear_probe, lr, head_lr_factor, layer_decay, freeze]
reduced_decode: true
min_image_size: 256
min_crop_area: 0.35
color_jitter: [0.2]
micro_batch_size: 16
epochs: 8
# A head that is fitted first sends no noise into the body, and its score is the one to beat.
linear_probe: true
# Small batches of one kind of photo give worse statistics than those of the pretraining.
frozen_batchnorm: true
optimizer: adamw
# DINOv2's weights are small. At four times this, a few updates undo its pretraining.
lr: 2.5e-5
head_lr_factor: 4
layer_decay: 0.9
# The first blocks have the least to learn, and their gradients cost as much as any.
freeze: 3
clip_grad: 1.0
weight_decay: 0.01
warmup_epochs: 1
decay_after_warmup: true
label_smoothing: 0.1
logit_adjustment: true
precision: bfloat16
cpu_amp: true
