"""What `portackpt.lightning` exports. Only `strategies` goes beyond its public interface."""
