# Your own table. Add --data.path FILE --data.target COLUMN; docs/tables.md has the other options.
class_path: gapa_lightning.datamodules.TableDataModule
init_args:
  split: random
  val_share: 0.2
  test_share: 0.2
