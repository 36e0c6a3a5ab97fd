"""The Ray backend: the only package that imports Ray.

`launcher` runs training and `batch_inference` runs prediction. Every use of a private or
undocumented part of Ray is in `ray_compat`.
"""
