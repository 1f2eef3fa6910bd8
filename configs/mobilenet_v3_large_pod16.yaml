description: MobileNetV3-Large on ImageNet, as published for an IPU-POD16
base: mobilenet_v3_small_pod4
model: mobilenet-v3-large
recompute_mode: none
pipeline_splits: [blocks/1/1, blocks/3/1, blocks/4/1]
