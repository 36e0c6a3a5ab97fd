# Emotion per clip with WavLM, on all available GPUs.
#   raytrainer train configs/emotion.yaml data.train=train.csv data.valid=valid.csv data.test=test.csv
model:
  encoder: microsoft/wavlm-base-plus  # or microsoft/wavlm-large, with train.lr: 3.0e-5
train:
  epochs: 10
  batch_size: 16
  lr: 5.0e-5
  head_lr: 1.0e-3
  class_weights: balanced
