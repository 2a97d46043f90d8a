"""What every other folder needs: the config, ranks, files, the clock and errors."""
