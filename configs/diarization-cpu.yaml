# Emotion diarization (a label per frame), sized to train in a few minutes on two CPU cores.
#   raytrainer train configs/diarization-cpu.yaml data.train=train.json data.valid=valid.json data.test=test.json
# If data.train has only one label per clip, add augment.splice=on.
task: frame
model:
  encoder: facebook/wav2vec2-base-960h
  layers: 6
  freeze: 2
  layerdrop: 0
  min_segment_seconds: 1.0  # an emotion lasts at least a phrase
train:
  epochs: 5
  batch_size: 2
  lr: 2.0e-4
  class_weights: balanced
