"""What every process needs: start and exit, logs, errors, sizes and addresses."""
