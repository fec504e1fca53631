"""Generated training runs, restored into twins and judged without portackpt's help.

`cases` turns a seed into features, `run` builds them and `judge` compares. `__main__` is the long
run. Only cases whose right result is a restore without a warning are generated.
"""
