# Handwritten digits: the first 1,000 images of each class. Downloads 12 MB unless the data folder has it.
class_path: gapa_lightning.datamodules.MNISTDataModule
init_args:
  train_size: 10000 # null for all 55,000
  batch_size: 256
