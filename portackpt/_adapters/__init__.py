"""What portackpt knows about the insides of other libraries."""
