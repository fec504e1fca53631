"""`assert_resumes` under default settings, over other people's optimizers and models.

From tests/, `python -m support.sweep` runs every case, and takes names or globs such as "timm/*".
"""
