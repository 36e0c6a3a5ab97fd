# A small WavLM on synthetic vowels. `make demo` generates both (python -m raytrainer.demo) and trains.
data:
  train: runs/demo-data/train.csv
  valid: runs/demo-data/valid.csv
  test: runs/demo-data/test.csv
model:
  encoder: runs/demo-data/encoder
  dropout: 0
  time_mask: 0
train:
  epochs: 15
  batch_size: 8
  lr: 1.0e-3  # high, because this encoder starts from random weights
  head_lr: 1.0e-2
scaling:
  workers: 2
  device: cpu
