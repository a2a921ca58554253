# Pictures of clothes: the first 1,000 images of each class. Downloads 31 MB unless the data folder has it.
class_path: gapa_lightning.datamodules.FashionMNISTDataModule
init_args:
  train_size: 10000 # null for all 55,000
  batch_size: 256
