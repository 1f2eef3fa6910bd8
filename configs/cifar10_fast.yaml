# After airbench94_muon.py in github.com/KellerJordan/cifar10-airbench (arXiv 2404.00498). That sums
# the loss over a batch of 2,000, so its rates of 0.053 and 0.67 are 106 and 1,340 here. The batch is
# cut in four, so that up to four processes can share it; batch norm's momentum is 0.4 per update.
description: A small network to 94% on CIFAR-10 in eight epochs, with Muon
data: cifar10
model: airbench94
image_size: 32
crop_ratio: 1.0
mean: [0.4914, 0.4822, 0.4465]
std: [0.2470, 0.2435, 0.2616]
train_crop: shifted
max_shift: 2
shift_padding: reflect
alternating_flip: true
tta: flip_shift
batchnorm_momentum: 0.12
micro_batch_size: 500
replicas: 4
epochs: 8
stem_epochs: 3
lr_schedule: linear
optimizer: muon
muon_lr: 0.24
muon_momentum: 0.6
muon_steps: 3
muon_normalize: true
lr: 106
head_lr_factor: 12.64
momentum: 0.85
nesterov: true
weight_decay: 0.004
independent_decay: true
decay_biases: true
label_smoothing: 0.2
precision: bfloat16
cpu_amp: true
validation_mode: after
log_every: 25
