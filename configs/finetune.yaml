description: Adapt a pretrained model to your own class folders, from a few hundred images up
model: resnet50.a1_in1k
pretrained: true
holdout: 0.15
reduced_decode: true
min_image_size: 256
min_crop_area: 0.35
auto_augment: trivial
micro_batch_size: 16
epochs: 12
# Small batches of one kind of photo give worse statistics than those of the pretraining.
frozen_batchnorm: true
# A new head has everything to learn, and a pretrained body has much to lose.
optimizer: adamw
lr: 4.0e-4
head_lr_factor: 25
weight_decay: 0.01
warmup_epochs: 1
decay_after_warmup: true
label_smoothing: 0.1
precision: bfloat16
