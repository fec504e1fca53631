"""What is built on the operations: `open`, the manager, conversion and the command."""
