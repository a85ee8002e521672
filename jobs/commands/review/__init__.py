"""What is done with an output afterwards: verify, report, compare and export. All of it streams."""
