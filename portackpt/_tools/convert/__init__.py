"""`portackpt convert`. Every other format is read into a checkpoint, or written from one."""
