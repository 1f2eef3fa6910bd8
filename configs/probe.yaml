description: Fit a linear head on a frozen pretrained model, in one pass over your images
model: facebook/dinov2-small
fallback_model: resnet50.a1_in1k
pretrained: true
holdout: 0.15
auto_settings: [resize_mode, image_size, class_balance, best_metric]
linear_probe: true
freeze: backbone
epochs: 0
micro_batch_size: 16
