# diarization.yaml, but starting from a model that is already fine-tuned. Only model.encoder differs.
#   raytrainer train configs/diarization-from-finetuned.yaml data.train=ZED.json
task: frame
data:
  split: [80, 10, 10]  # holds out valid and test from train, unless they are set
model:
  encoder: speechbrain/emotion-diarization-wavlm-large  # or an earlier run: runs/diarization
  layer_mix: false  # a linear head on the last layer
train:
  epochs: 15
  batch_size: 2  # global batch size: set it to at least the number of workers
  lr: 1.0e-5
  head_lr: 1.0e-4
  fit_head: false
  schedule: newbob
  warmup: 0
  max_grad_norm: 5
  class_weights: {sad: 8, happy: 20, neutral: 1, angry: 20}
augment:
  noise: {probability: 0.5, snr_db: [10, 20]}
  drop_freq: {probability: 0.5, count: [2, 4]}
  drop_chunk: {probability: 1, count: [1, 2], seconds: [0.1, 1.0]}
