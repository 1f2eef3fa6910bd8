description: ResNet-50 on ImageNet, as published for an IPU-POD4
base: resnet50_pod16
gradient_accumulation: 228
replicas: 4
