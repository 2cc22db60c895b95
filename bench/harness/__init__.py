"""What all suites share: timing, the race driver, result files, tables and plots. It imports no suite."""
