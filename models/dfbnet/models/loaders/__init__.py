"""A user's model, in whatever form it comes, with its weights, labels and preprocessing.

`loading.load_model` picks the loader. Each takes a `ModelRequest` and returns a `Pretrained`.
"""
