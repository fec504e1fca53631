"""torch: tensors, modules, optimizers and schedulers. `kinds` enters them."""
