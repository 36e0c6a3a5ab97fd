# Emotion per clip, sized for two CPU cores and a small corpus: only the head is trained.
#   raytrainer train configs/emotion-cpu.yaml data.train=train.csv data.valid=valid.csv data.test=test.csv
# With thousands of clips, try fine-tuning too: model.freeze=2 train.batch_size=8
model:
  encoder: facebook/wav2vec2-base-960h
  layers: 6  # the upper layers are fine-tuned for transcription, not prosody
  freeze: encoder
train:
  epochs: 3
  batch_size: 16
  class_weights: balanced
