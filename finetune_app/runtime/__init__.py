"""What every part stands on: ranks, hardware, files, the terminal and errors."""
