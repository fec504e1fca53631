"""portackpt inside the Hugging Face `Trainer`."""
