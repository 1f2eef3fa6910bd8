description: ViT-B/16 from scratch on ImageNet with LAMB, as published for an IPU-POD16
base: vit_b16_pretrain
gradient_accumulation: 2048
training_steps: 11730
optimizer: lamb
lr: 0.006
weight_decay: 0.01
# The published 1e-6, divided by the 8,192 micro-batches that its run sums. LAMB's decay is decoupled.
optimizer_eps: 1.220703125e-10
warmup_steps: 1200
loss_scaling: 1024
