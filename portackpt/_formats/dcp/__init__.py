"""Folders from torch.distributed.checkpoint's own `FileSystemWriter`.

`.metadata` is a pickle that lists the entries, the chunks of each tensor, and where each chunk or
other value lies in the `.distcp` files. Such an item is usually a whole archive of `torch.save`.
"""
