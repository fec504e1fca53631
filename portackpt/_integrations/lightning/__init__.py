"""What `portackpt.lightning` exports. It uses only what Lightning makes public."""
