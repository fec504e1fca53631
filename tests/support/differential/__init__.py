"""Generated training runs, restored into twins and judged without portackpt's help.

`cases` turns a seed into features, `run` builds them and `judge` compares. `__main__` is the long
run. The right result of each case is a restore without a warning, after a refusal if it has a
number that no class's code explains.
"""
