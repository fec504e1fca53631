"""What the tests share. It is imported by every child process, so it imports nothing itself."""
