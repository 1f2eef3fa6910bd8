description: ViT-B/16 from scratch on ImageNet with Adam, as published for an IPU-POD16
model: vit_base_patch16_224
data: imagenet
exif_rotation: false
mean: [0.5, 0.5, 0.5]
std: [0.5, 0.5, 0.5]
min_crop_area: 0.05
horizontal_flip: false
auto_augment: imagenet
mixup_alpha: 0.5
hidden_dropout: 0.1
attention_dropout: 0.1
micro_batch_size: 8
gradient_accumulation: 128
replicas: 4
epochs: 300
optimizer: adam
lr: 1.0e-3
# The published run sums its 512 micro-batches' gradients, where Headrace averages them. Adam adds
# the decay to the gradient, so these are its 0.004 and 1e-8, each divided by 512.
weight_decay: 7.8125e-6
optimizer_eps: 1.953125e-11
lr_schedule: cosine
warmup_steps: 10000
decay_after_warmup: true
precision: "16.16"
loss_scaling: 128
seed: 42
recompute_mode: auto
pipeline_splits: [blocks/3, blocks/6, blocks/9]
enable_stochastic_rounding: true
enable_optimizer_rts: true
available_memory_proportion: [0.3]
