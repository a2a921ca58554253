# The defaults: the network for tables, or a plain MLP for images. docs/network.md describes them.
class_path: gapa_lightning.BackboneModule
init_args:
  depth: 3
  schedule: cosine
