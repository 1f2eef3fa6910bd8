description: ResNet-50 on ImageNet, as published for an IPU-POD64
base: resnet50_pod16
gradient_accumulation: 14
replicas: 64
