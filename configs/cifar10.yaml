# The rate, decay, batch, length and policy are those of the Wide-ResNet CIFAR-10 configuration in
# github.com/automl/trivialaugment, without its Nesterov momentum and cutout.
description: ResNet-18 from scratch on CIFAR-10, with TrivialAugment
data: cifar10
model: resnet18
image_size: 32
small_stem: true
crop_ratio: 1.0
mean: [0.4914, 0.4822, 0.4465]
std: [0.2470, 0.2435, 0.2616]
train_crop: shifted
auto_augment: trivial
micro_batch_size: 128
replicas: 1
epochs: 200
optimizer: sgd
lr: 0.1
momentum: 0.9
weight_decay: 5.0e-4
precision: bfloat16
log_every: 100
