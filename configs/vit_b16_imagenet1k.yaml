description: ViT-B/16 from ImageNet-21k weights on ImageNet, as published for an IPU-POD16
base: vit_b16_cifar10
data: imagenet
exif_rotation: false
gradient_accumulation: 30
training_steps: 5000
lr: 0.08
weight_decay: 1.0e-5
warmup_steps: 800
loss_scaling: 0.25
validation_frequency: 1
device_iterations: 8
