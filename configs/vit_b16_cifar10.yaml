description: ViT-B/16 from ImageNet-21k weights on CIFAR-10, as published for an IPU-POD16
model: vit_base_patch16_224.orig_in21k
pretrained: true
data: cifar10
image_size: 224
interpolation: bilinear
crop_ratio: 0.875
min_crop_area: 0.05
horizontal_flip: false
mean: [0.5, 0.5, 0.5]
std: [0.5, 0.5, 0.5]
hidden_dropout: 0.1
micro_batch_size: 17
gradient_accumulation: 128
replicas: 4
training_steps: 2000
optimizer: sgd
lr: 0.03
momentum: 0.9
weight_decay: 0
lr_schedule: cosine
warmup_steps: 500
decay_after_warmup: true
precision: "16.16"
seed: 42
validation_frequency: 20
recompute_mode: auto
pipeline_splits: [blocks/3, blocks/6, blocks/9]
enable_stochastic_rounding: true
enable_optimizer_rts: true
available_memory_proportion: [0.3]
