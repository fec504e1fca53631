"""What `portackpt.lightning` exports. Only `plugin` goes beyond its public interface."""
