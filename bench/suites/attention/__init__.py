"""What the suites that race full-length attention share: cases, contenders, the reference and tables."""
