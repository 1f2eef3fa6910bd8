description: EfficientNet-B4 with grouped convolutions and group norm, as published for an IPU-POD16
base: efficientnet_b0_g16_gn_pod16
model: efficientnet-b4
efficientnet_group_dim: 16
efficientnet_expand_ratio: 4
mixup_alpha: 0.2
cutmix_lambda_low: 0.65
cutmix_lambda_high: 1.0
cutmix_disable_prob: 0.35
micro_batch_size: 4
gradient_accumulation: 64
lr: 0.1
recompute_checkpoints: [add_1, add_3]
pipeline_splits: [blocks/3/0/bn2]
device_iterations: 4
enable_stochastic_rounding: true
enable_optimizer_rts: true
available_memory_proportion: [0.1]
exchange_memory_target: memory
