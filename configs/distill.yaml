description: Teach a small, fast model the answers of a better one, given as --teacher
model: resnet18.a1_in1k
pretrained: true
holdout: 0.15
auto_settings: [image_size, class_balance, best_metric]
reduced_decode: true
min_crop_area: 0.35
color_jitter: [0.2]
# Blends are images on which the student has yet to agree with its teacher.
mixup_alpha: 1.0
micro_batch_size: 16
epochs: 15
teacher_weight: 0.8
linear_probe: true
frozen_batchnorm: true
optimizer: adamw
lr: 6.0e-4
head_lr_factor: 4
clip_grad: 1.0
weight_decay: 0.01
warmup_epochs: 1
decay_after_warmup: true
logit_adjustment: true
precision: bfloat16
cpu_amp: true
